"""Writes transformers' greedy replies in float32, which the client tests expect from the server.

Usage: python tools/make_greedy_chats.py
"""

import torch
import transformers
from make_expected import write

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 32
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "user", "content": "Write a Python function that adds two numbers."}],
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "My name is Zoë."},
        {"role": "assistant", "content": "Nice to meet you, Zoë!"},
        {"role": "user", "content": "What is my name?"},
    ],
]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for messages in CONVERSATIONS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        result = model.generate(
            **prompt, do_sample=False, max_new_tokens=MAX_TOKENS, return_dict_in_generate=True, output_logits=True
        )
        prompt_ids = prompt["input_ids"][0].tolist()
        output_ids = result.sequences[0, len(prompt_ids) :].tolist()
        best = torch.cat(result.logits).topk(2).values
        margin = round(float((best[:, 0] - best[:, 1]).min()), 4)
        text = tokenizer.decode(output_ids, skip_special_tokens=True)
        cases.append({"messages": messages, "prompt_ids": prompt_ids, "output_ids": output_ids, "output_text": text})
        print(f"{text!r}: the closest runner-up is {margin} behind")
    write("greedy_chats", {"model": MODEL, "max_tokens": MAX_TOKENS, "cases": cases})


if __name__ == "__main__":
    main()
