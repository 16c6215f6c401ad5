"""`folded`, whose result is in the hashes of targets and prompts."""

import string
import sys
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.data.targets import ALREADY_FOLDED, folded

QUICK = "".join(ALREADY_FOLDED.findall("".join(map(chr, range(sys.maxunicode + 1)))))


def reference(text):
    if not text.isascii():
        text = "".join(unicodedata.normalize("NFC", text).casefold().split())
    return text.encode(errors="surrogatepass").lower().translate(None, string.whitespace.encode())


def test_no_character_that_counts_as_folded_changes_or_joins_the_one_before_it():
    decomposed = (unicodedata.normalize("NFD", chr(code)) for code in range(0x20000))
    joining = {character for parts in decomposed for character in parts[1:]}
    assert reference(QUICK) == QUICK.encode()
    assert not any(map(unicodedata.combining, QUICK))
    assert joining.isdisjoint(QUICK)


@settings(max_examples=500, derandomize=True)
@given(
    st.lists(
        st.sampled_from("aZ \n\x1c\x1f\x85\xa0\u3000éÉßµİ’日か가\u0301\u3099\u11a8\ud800\udc80😀") | st.characters()
    )
)
def test_a_text_folds_as_normalizing_and_casefolding_have_it(characters):
    for start in range(len(characters)):
        text = "".join(characters[start : start + 4])
        assert folded(text) == reference(text)
