"""Compile each Triton kernel for an RTX 3090, with no GPU. This is a script, since the interpreter must be off."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cgpo_lightning.models.cuda import lean, paged_attention

HEAD = {"SIZE": 256, "WIDE": 256}
KERNELS = [
    (
        paged_attention._attend,
        "*bf16 *bf16 *bf16 *i64 *i64 *bf16 *fp32 i32 i32 i32 i32 fp32 i32",
        HEAD | {"SOFTCAP": 50.0, "HEADS": 4, "GROUP": 7, "TALL": 16, "PAGE": 64},
    ),
    (paged_attention._merge, "*bf16 *fp32 *bf16 i32", HEAD | {"MOST": 16}),
    (lean._rotate, "*bf16 *bf16 *bf16 *bf16", {"Q_HEADS": 28, "K_HEADS": 4, "HALF": 48, "TALL": 32, "WIDE": 64}),
    (lean._gate, "*bf16 *bf16 i32", {}),
]

if __name__ == "__main__":
    options = dict(paged_attention._TUNING)
    block = {"BLOCK": options.pop("BLOCK")}
    for kernel, types, constants in KERNELS:
        constants |= block if "BLOCK" in kernel.arg_names else {}
        signature = dict(zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True))
        compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 86, 32), options)
        print(compiled.metadata.shared)
