"""Does an export behave the same wherever it is served? docs/serving.md says how to set up what this needs.

It compares the token ids and logits under this environment's transformers with those under another release, then
converts the export to GGUF and compares llama.cpp's prompt and first greedy tokens.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import llama_server
import numpy as np

CHATS = [
    [{"role": "user", "content": "Ada has 7 boxes with 12 eggs in each box. How many eggs does she have?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What's 15 − 8? Say why.\n" * 20}],
]
NEW_TOKENS = 16


def observe(model, output):
    """Runs under each release of transformers."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network, seen = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), {}
    for n, chat in enumerate(CHATS):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        with torch.no_grad():
            seen |= {f"ids{n}": inputs["input_ids"][0], f"logits{n}": network(**inputs).logits[0]}
        seen[f"greedy{n}"] = network.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[
            0, len(seen[f"ids{n}"]) :
        ]
    np.savez(output, version=transformers.__version__, **seen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an export's folder")
    parser.add_argument("--python", required=True, help="the Python of an environment with transformers 4.57 and gguf")
    parser.add_argument("--converter", required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--server", default="llama-server")
    options, verdicts = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, python in (("ours", sys.executable), ("other", options.python)):
            subprocess.run([python, __file__, "observe", options.model, Path(scratch, name)], check=True)
        ours, other = (np.load(Path(scratch, f"{name}.npz")) for name in ("ours", "other"))
        gguf = Path(scratch, "model.gguf")
        subprocess.run(
            [options.python, options.converter, options.model, "--outtype", "f32", "--outfile", gguf], check=True
        )
        with llama_server.running(options.server, gguf, "--jinja", "-t", 1, "-ctk", "f32", "-ctv", "f32") as url:
            ask = partial(llama_server.ask, url)
            for n, chat in enumerate(CHATS):
                ids, gap = ours[f"ids{n}"].tolist(), np.abs(ours[f"logits{n}"] - other[f"logits{n}"]).max()
                verdicts[f"chat {n}: transformers {other['version']} gives the same {len(ids)} ids"] = (
                    ids == other[f"ids{n}"].tolist()
                )
                verdicts[f"chat {n}: its logits differ by at most {gap:.2g}"] = gap < 1e-3
                prompt = ask("apply-template", {"messages": chat})["prompt"]
                tokens = ask("tokenize", {"content": prompt, "parse_special": True})["tokens"]
                verdicts[f"chat {n}: llama.cpp gives the same ids"] = tokens == ids
                reply = ask(
                    "completion", {"prompt": ids, "n_predict": NEW_TOKENS, "temperature": 0, "return_tokens": True}
                )
                verdicts[f"chat {n}: llama.cpp gives the same {len(reply['tokens'])} greedy tokens"] = (
                    reply["tokens"] == ours[f"greedy{n}"].tolist()
                )
    for text, passed in verdicts.items():
        print(f"{'ok' if passed else 'FAILED':<8}{text}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    observe(*sys.argv[2:]) if sys.argv[1:2] == ["observe"] else main()
