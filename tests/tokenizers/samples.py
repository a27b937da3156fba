"""Texts that tell tokenizers apart, and small vocabularies made for them."""

import functools
import random
from itertools import pairwise

from bench.vocabularies import as_metadata, vocabulary
from gpullm import Tokenizer

WRITTEN = [
    "I'm sure they'RE right: it's O'Neill's, and we'LL say 'tis so. Don't! HTTPServer parseXML iPhone McDonald'S",
    "Über Köln, ÉCOLE élève, Straße, İstanbul'da, ǅungla, ΟΔΟΣ Οδός, Привет МИР, Հայերեն, ქართული, naïve cafe\u0301",
    "東京タワーは333メートル。你好，世界！「引用」…한국어 ㄱㄴ ㄅㄆ ＡＢＣ１２３ ｶﾀｶﾅ 𠀀𠀁々 abc漢字def",
    "مرحبا، بالعالم۔ ٣٤٥٦ می\u200cخواهم שָׁלוֹם नमस्ते दुनिया। १२३४ ภาษาไทย ខ្មែរ",
    "1 12 123 1234 12345 123456 1234567 3.14159 1,000,000 x86_64 v2.0a 0xFF 10²³ ½ Ⅻ 12٣4567 year2024end",
    'def f(x):\n\tif x >= 1 and y["k"] != `z`:\n        return a/b // c  # ~$5^2 | _p\r\n}\n\n//x/\n/y <a href="#">',
    "🦙 👩\u200d👩\u200d👧 👍🏽 🇩🇪 ❤\ufe0f!!! ©®™ €5 — “quoted” (a|b) [\u200cx] <\u200cy> a▁b ▁",
    " a  b   c    d     e\n\nf\n\n\ng \n h \t\n\t i\r\n\r\nj\u00a0k\u3000l\u2028m\x85n\x0bo\x1cp" + " " * 19 + "q  ",
    "<sentinel:12> IMGIMGABZ IMGIMGABCDEZ\n\n\n\n\naaa \x00\x7f\u00ad\ufeff\ufffd\ue000\U000e0fff",
]
_PARTS = [
    *"aabszAZéÉßİΣжЖǅʰ東京のカ한ㄅ𠀀بक1207٣²'''.,!?/_-$^`~|([<\"#。，…—€🦙▁",
    *"      \n\n\r\t\u00a0\u3000\x85\x1c\x00\u0301\u093e\u200c\u200d",
    *("'s", "'T", "'re", "'LL", "123", "  ", " the", "The", "\r\n"),
]


def random_texts(seed, count, parts=_PARTS):
    draw = random.Random(seed).random  # the one method whose results Python promises to keep
    return ["".join(parts[int(draw() * len(parts))] for _ in range(1 + int(draw() * 24))) for _ in range(count)]


TEXTS = "", *WRITTEN, *random_texts(0, 30)


@functools.cache
def substring_merges(texts):
    """Return merges that make a token of any two or three characters of the texts, so that a wrong split shows."""
    pairs = [pair for text in texts for pair in pairwise(text.replace("▁", " ").replace("\0", ""))]
    triples = [(left, middle, right) for (left, middle), (again, right) in pairwise(pairs) if middle == again]
    merges = [*pairs, *((a + b, c) for a, b, c in triples), *((a, b + c) for a, b, c in triples)]
    draw = random.Random(0).random
    return sorted(dict.fromkeys(merges), key=lambda _: draw())


@functools.cache
def small(scheme, specials=(), texts=TEXTS):
    return vocabulary(scheme, substring_merges(texts), specials)


def make_tokenizer(keys, **changes):
    return Tokenizer(as_metadata(keys | changes))
