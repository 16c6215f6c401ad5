"""x"""


def locate_model(named, manifest, tokenizer):
    return named
