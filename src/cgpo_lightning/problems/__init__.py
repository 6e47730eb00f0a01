"""Problem sets and the prompts made from them."""
