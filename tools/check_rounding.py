"""How much of a small update does a bf16 export keep, and does its rounding raise the perplexity of other text?

It trains at the default rates, in full and with LoRA, and compares each export in bf16 with the exact weights in fp32.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cgpo_lightning.cli import main as cgpo
from cgpo_lightning.storage.tables import read_rows, write_jsonl


@torch.no_grad()
def measure(folder, dtype, pairs, texts):
    """The mean margin of the pairs, and the perplexity of the texts."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), AutoTokenizer.from_pretrained(folder)

    def logprobs(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])

    margins = [logprobs(p["prompt"] + p["chosen"]).sum() - logprobs(p["prompt"] + p["rejected"]).sum() for p in pairs]
    return torch.stack(margins).mean().item(), torch.cat([*map(logprobs, texts)]).mean().neg().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", help="a GSM8K file, whose first 32 rows are the text for perplexity")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    texts = [f"{row['question']}\n{row['answer']}" for row in list(read_rows(options.problems))[:32]]
    pairs = [
        {"prompt": f"What is {n} plus 17?", "chosen": f" We add them, and get {n + 17}.", "rejected": f" It is {n}."}
        for n in range(32)
    ]
    start = {dtype: measure(options.model, dtype, pairs, texts) for dtype in (torch.float32, torch.bfloat16)}
    for mode, rank in {"full": [], "LoRA": ["--model.lora_rank=8"]}.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_jsonl(folder / "pairs.jsonl", pairs)
            data = [f"--data.pairs={folder}/pairs.jsonl", "--data.pairs_per_step=4", f"--data.cache_dir={folder}/cache"]
            trainer = [f"--trainer.default_root_dir={folder}/runs", "--trainer.precision=bf16-mixed"]
            cgpo(["fit", f"--model.policy={options.model}", *rank, *data, *trainer])
            [run] = folder.glob("runs/*")
            last = max(run.glob("checkpoints/*"), key=lambda path: path.stat().st_mtime)
            cgpo(["export", f"--checkpoint={last}", f"--output={folder}/exact", "--precision=fp32"])
            exact = measure(folder / "exact", torch.float32, pairs, texts)
            served = measure(run / "model", torch.bfloat16, pairs, texts)
        kept = (served[0] - start[torch.bfloat16][0]) / (exact[0] - start[torch.float32][0])
        perplexity = {"start": start[torch.bfloat16][1], "export": served[1]}
        perplexity |= {"start in fp32": start[torch.float32][1], "exact weights in fp32": exact[1]}
        print(json.dumps({"mode": mode, "share of the margin kept": kept, "perplexity": perplexity}))


if __name__ == "__main__":
    main()
