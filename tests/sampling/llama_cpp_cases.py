"""What llama.cpp's samplers leave of seeded logits. To store it again, with llama-cpp-python installed:

python -m tests.sampling.llama_cpp_cases
"""

import ctypes
import dataclasses
import functools
import tempfile
import zlib
from pathlib import Path

import numpy as np

from bench.shapes import SHAPES
from tests.models.tiny import write_model
from tests.sampling.vocabulary import EOS, EOT, IDS, SIZE, WORDS, entries

STORED = Path(__file__).with_name("llama_cpp_cases.npz")
LARGE = 20_000
USUAL = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


@dataclasses.dataclass
class Case:
    """A sampler chain and its inputs.

    At each step the chain runs on new logits, and then accepts a token: mirostat's own, or the next of a text.
    """

    options: dict
    kind: str = "normal"
    size: int = SIZE
    steps: int = 3
    prompt: int = 0
    words: tuple = tuple(WORDS[:8])

    @functools.cached_property
    def name(self):
        return ascii(dataclasses.astuple(self))

    def inputs(self):
        """Return the prompt, then the logits and the token of each step."""
        # NumPy promises that this generator's numbers never change.
        random, text = np.random.RandomState(zlib.crc32(self.name.encode())), []
        words = [IDS[word] for word in self.words]
        while len(text) < self.prompt + self.steps:
            if len(text) > 4 and random.rand() < 0.4:
                text += text[random.randint(len(text)) :][: random.randint(2, 12)]
            else:
                text.append(words[random.randint(len(words))])
        logits = [self._logits(random, words).astype(np.float32) for _ in range(self.steps)]
        return text[: self.prompt], list(zip(logits, text[self.prompt :], strict=False))

    def _logits(self, random, words):
        if self.kind == "ramp":  # which compresses well, for the samplers that leave every token
            return np.arange(self.size) % 7 - 3.0
        if self.kind == "zipf":
            return 9 - random.uniform(1.05, 1.8) * np.log(random.permutation(self.size) + random.uniform(1, 1.9))
        logits = random.normal(0, random.uniform(2, 5), self.size)
        if self.kind == "banned":
            logits[random.rand(self.size) < 0.5] = -np.inf
        if self.kind == "words":
            logits[words] = logits.max() + random.normal(2, 1, len(words))
        if self.kind == "code":
            logits = logits / 4 - 9
            logits[words] = random.normal(0, random.uniform(0.1, 2.5), len(words))
            logits[[EOS, EOT]] = random.normal(-6, 2.5, 2)
        return logits


def _only(name, **options):
    return {"samplers": [name], **options}


@functools.cache
def cases():
    listed = [Case(_only("top_k", top_k=count), size=LARGE, steps=2) for count in (1, 2, 40, 200)]
    listed += [Case(_only("top_k", top_k=count), steps=1) for count in (-1, 0, SIZE - 1, SIZE, SIZE + 1)]
    for keep in (0, 1, 7):
        listed += [Case(_only("top_p", top_p=mass, min_keep=keep)) for mass in (0, 0.3, 0.95)]
        listed += [Case(_only("min_p", min_p=ratio, min_keep=keep)) for ratio in (0.001, 0.2, 1)]
        listed += [Case(_only("typ_p", typical_p=mass, min_keep=keep)) for mass in (0, 0.5, 0.95)]
    for name, key, value, off in (
        ("top_p", "top_p", 0.9, 1),
        ("min_p", "min_p", 0.01, 0),
        ("typ_p", "typical_p", 0.7, 1),
    ):
        listed += [
            Case(_only(name, **{key: value}), "zipf", LARGE, steps=2),
            Case(_only(name, **{key: off}), "ramp", steps=1),
            Case(_only(name, **{key: value}, min_keep=1000), "ramp", steps=1),
        ]
    listed += [Case(_only("top_p", top_p=0.9, min_keep=4), "banned"), Case(_only("min_p", min_p=0.01), "banned")]
    listed += [Case(_only("top_n_sigma", top_n_sigma=n), kind) for n in (0.01, 1, 2) for kind in ("normal", "banned")]
    listed += [Case(_only("top_n_sigma", top_n_sigma=n), "ramp", steps=1) for n in (-1, 0)]
    narrow = {"samplers": ["top_k", "xtc", "temperature"], "top_k": 12, "temperature": 1}
    for threshold, keep in ((0, 0), (0.02, 0), (0.02, 7), (0.1, 0), (0.1, 11), (0.5, 0), (0.6, 0)):
        listed.append(Case(narrow | {"xtc_probability": 1, "xtc_threshold": threshold, "min_keep": keep}, steps=5))
    listed += [Case(narrow | {"temperature": temperature}) for temperature in (0.01, 0.7, 5)]
    for reach, exponent in ((0.5, 1), (0.5, 2.5), (3, 0.4), (0.3, 0)):
        listed.append(Case(narrow | {"dynatemp_range": reach, "dynatemp_exponent": exponent}))
    listed.append(Case(_only("temperature", temperature=1, dynatemp_range=0.7), "banned", steps=1))
    listed.append(Case({"samplers": [], "logit_bias": {0: 1.5, 7: -np.inf, SIZE - 1: -100}}, "ramp", steps=1))
    listed.append(Case({"samplers": [], "logit_bias": {EOS: 9}, "ignore_eos": True}, "ramp", steps=1))

    penalties = {"repeat_penalty": 1.3, "frequency_penalty": 0.25, "presence_penalty": 0.6}
    for options in (
        *({key: value} for key, value in penalties.items()),
        {"repeat_penalty": 0.5, "frequency_penalty": -0.5, "presence_penalty": -1},
        *(penalties | {"repeat_last_n": span} for span in (-1, 0, 1, 5, 1000)),
    ):
        listed.append(Case(_only("penalties", **options), "ramp", steps=12, prompt=70, words=tuple(WORDS)))

    marked = ("a", "b", "c", "ab", "ca", "d", "x", "y", "yz", "a:", "<0x0A>")
    for options, words in (
        *(({"dry_allowed_length": length}, marked) for length in (0, 1, 2, 5)),
        *(({"dry_penalty_last_n": span}, ("a", "b")) for span in (-1, 0, 2, 3, 9)),
        *(({"dry_base": base, "dry_sequence_breakers": []}, marked) for base in (1, 1.1, 4)),
        ({"dry_penalty_last_n": -1, "dry_base": 1.01}, ("a",)),
        ({"dry_penalty_last_n": -1}, ("a",)),
        ({"dry_sequence_breakers": ["ab"]}, marked),
        ({"dry_sequence_breakers": ["xyz", "dab"], "dry_allowed_length": 1}, ("x", "xy", "yz", "z", "d", "ab")),
        ({"dry_sequence_breakers": ["dxdx", "xd", "x"], "dry_penalty_last_n": 7}, ("d", "x", "d", "d")),
        ({"dry_sequence_breakers": ["dxxd", "xx"], "dry_allowed_length": 1}, ("d", "x")),
        ({"dry_sequence_breakers": ["ddx"], "dry_allowed_length": 1, "dry_penalty_last_n": 4}, ("d", "x")),
        ({"dry_sequence_breakers": ["##", "im_end"]}, ("d#", "#", "##", "a", "b", "c", "<|im_end|>")),
        ({"dry_sequence_breakers": ["é"]}, ("<0xC3>", "<0xA9>", "a")),
    ):
        listed.append(Case(_only("dry", dry_multiplier=0.8, **options), "ramp", steps=30, prompt=200, words=words))
    listed.append(Case(_only("dry", dry_multiplier=2), "ramp", steps=30, words=("a", "b")))

    for version in (1, 2):
        for tau, eta, temperature in ((5, 0.1, 0.8), (3, 0.6, 1), (0.1, 1, 1)):
            options = {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": eta, "temperature": temperature}
            listed.append(Case(options, "zipf", steps=12))
        listed.append(Case({"mirostat": version, "mirostat_tau": 4, "temperature": 1}, "zipf", LARGE, steps=6))

    code = tuple(WORDS[:24])
    listed.append(Case(_only("infill"), "code", steps=20, words=code))
    listed += [Case({"samplers": ["top_k", "infill"], "top_k": k}, "code", steps=30, words=code) for k in (1, 6, 30)]
    listed.append(Case({"samplers": ["top_k", "top_p", "infill"], "top_p": 0.99}, "code", steps=30, words=code))

    listed.append(Case({}, "zipf", LARGE, steps=6))
    listed.append(Case({"top_n_sigma": 0.7, "top_p": 1, "min_p": 0, "dynatemp_range": 0.5}))
    everything = penalties | {"dry_multiplier": 0.8, "top_k": 30, "top_p": 0.97, "min_p": 0.01, "min_keep": 2}
    everything |= {"xtc_probability": 1, "xtc_threshold": 0.2, "temperature": 1.4, "logit_bias": {IDS["a"]: 2}}
    random = np.random.RandomState(0)
    for order in (USUAL, USUAL[::-1], [*USUAL, "penalties", "top_p"], *(random.permutation(USUAL) for _ in range(8))):
        # Apart, since llama.cpp's typical sampler computes NaN from the bans that top-n-sigma leaves.
        for extra in ({"top_n_sigma": 2.5, "dynatemp_range": 0.4}, {"typical_p": 0.9}):
            options = everything | extra | {"samplers": list(map(str, order))}
            listed.append(Case(options, "words", steps=4, prompt=20))
    return listed


def _native_chain(llama, vocabulary, case):
    """Return the chain as llama-server builds it, with its defaults, but without the last draw."""
    option = case.options.get
    keep, temperature = option("min_keep", 0), option("temperature", 0.8)
    breakers = [text.encode() for text in option("dry_sequence_breakers", ["\n", ":", '"', "*"])]

    def span(key):
        return case.prompt + case.steps if option(key) == -1 else option(key, 64)

    arguments = {
        "penalties": (
            *("penalties", case.size, span("repeat_last_n"), option("repeat_penalty", 1)),
            *(option("frequency_penalty", 0), option("presence_penalty", 0)),
        ),
        "dry": (
            *("dry", vocabulary, option("dry_multiplier", 0), option("dry_base", 1.75)),
            *(option("dry_allowed_length", 2), span("dry_penalty_last_n")),
            *((ctypes.c_char_p * len(breakers))(*breakers), len(breakers)),
        ),
        "top_n_sigma": ("top_n_sigma", option("top_n_sigma", -1)),
        "top_k": ("top_k", option("top_k", 40)),
        "typ_p": ("typical", option("typical_p", 1), keep),
        "top_p": ("top_p", option("top_p", 0.95), keep),
        "min_p": ("min_p", option("min_p", 0.05), keep),
        "xtc": ("xtc", option("xtc_probability", 0), option("xtc_threshold", 0.1), keep, 0),
        "temperature": ("temp_ext", temperature, option("dynatemp_range", 0), option("dynatemp_exponent", 1)),
        "infill": ("infill", vocabulary),
    }
    feedback = option("mirostat_tau", 5), option("mirostat_eta", 0.1)
    calls = {
        0: [arguments[name] for name in option("samplers", USUAL)],
        1: [("temp", temperature), ("mirostat", case.size, 0, *feedback, 100)],
        2: [("temp", temperature), ("mirostat_v2", 0, *feedback)],
    }[option("mirostat", 0)]
    biases = list(option("logit_bias", {}).items())
    if option("ignore_eos"):
        biases += [(token, -np.inf) for token in range(SIZE) if llama.llama_vocab_is_eog(vocabulary, token)]
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for name, *values in [
        ("logit_bias", case.size, len(biases), (llama.llama_logit_bias * len(biases))(*biases)),
        *calls,
    ]:
        llama.llama_sampler_chain_add(chain, getattr(llama, f"llama_sampler_init_{name}")(*values))
    return chain


def _native_steps(llama, vocabulary, case):
    """Run a case, giving for each step the unbanned tokens left, by id, their logits, and the accepted token."""
    chain, (prompt, steps) = _native_chain(llama, vocabulary, case), case.inputs()
    for token in prompt:
        llama.llama_sampler_accept(chain, token)
    for logits, token in steps:
        records = np.zeros(case.size, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        records["id"], records["logit"] = np.arange(case.size), logits
        array = llama.llama_token_data_array(records.ctypes.data_as(llama.llama_token_data_p), case.size, -1, False)
        llama.llama_sampler_apply(chain, ctypes.byref(array))
        left = np.frombuffer(ctypes.string_at(array.data, array.size * records.itemsize), records.dtype)
        accepted = int(left["id"][array.selected]) if case.options.get("mirostat") else token
        llama.llama_sampler_accept(chain, accepted)
        left = np.sort(left[left["logit"] > -np.inf], order="id")
        yield left["id"], left["logit"], accepted
    llama.llama_sampler_free(chain)


def _store():
    import llama_cpp as llama

    with tempfile.TemporaryDirectory() as folder:
        shape = dataclasses.replace(SHAPES["tiny"], vocabulary=SIZE)
        path = write_model(Path(folder) / "model.gguf", shape, "F16", metadata=entries())
        options = llama.llama_model_default_params()
        options.vocab_only = True
        model = llama.llama_model_load_from_file(bytes(path), options)
    vocabulary = llama.llama_model_get_vocab(model)
    steps = [step for case in cases() for step in _native_steps(llama, vocabulary, case)]
    tokens, logits, accepted = zip(*steps, strict=True)
    np.savez_compressed(
        STORED,
        names=[case.name.encode() for case in cases()],
        counts=list(map(len, tokens)),
        tokens=np.concatenate(tokens).astype(np.uint16),
        logits=np.concatenate(logits),
        accepted=accepted,
    )


@functools.cache
def stored():
    """Return the steps of each case, by its name."""
    with np.load(STORED) as file:
        assert file["names"].tolist() == [case.name.encode() for case in cases()], "store the cases again"
        cuts = file["counts"].cumsum()[:-1]
        steps = zip(np.split(file["tokens"], cuts), np.split(file["logits"], cuts), file["accepted"], strict=True)
    return {case.name: [next(steps) for _ in range(case.steps)] for case in cases()}


if __name__ == "__main__":
    _store()
