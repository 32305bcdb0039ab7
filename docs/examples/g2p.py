"""English spelling to phonemes with the published weights of g2p-en (Apache-2.0), without PyTorch.

    python docs/examples/g2p.py hello activationist

An encoder GRU reads all words as one ragged batch. From its final state a decoder GRU emits one
phoneme a step, each fed back as its next input.
"""

import argparse
import string
from collections.abc import Sequence

import numpy as np
from published import fetch

import pydnn.layers

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
# ARPAbet in alphabetical order, vowels with their stress. The model also has a UW without one.
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted([*STRESSED, "UW", *CONSONANTS.split()])]
START, END = PHONEMES.index("<s>"), PHONEMES.index("</s>")
KEYS = {"weight_ih_l0": "w_ih", "weight_hh_l0": "w_hh", "bias_ih_l0": "b_ih", "bias_hh_l0": "b_hh"}


class Pronouncer:
    def __init__(self) -> None:
        path = fetch("g2p-en==2.1.0", "g2p_en/checkpoint20.npz")
        self.weights = pydnn.layers.read_weights(path)
        # The checkpoint has PyTorch's layout under names of its own.
        self.encoder, self.decoder = (
            pydnn.layers.from_torch(
                {key: self.weights[f"{part}_{name}"] for key, name in KEYS.items()},
                batch_first=False,
            )
            for part in ("enc", "dec")
        )

    def __call__(self, words: Sequence[str]) -> list[list[str]]:
        lengths = [len(word) + 1 for word in words]
        letters = np.zeros((max(lengths), len(words)), int)
        for n, word in enumerate(words):
            known = [letter if letter in LETTERS else "<unk>" for letter in map(str.lower, word)]
            letters[: lengths[n], n] = [LETTERS.index(letter) for letter in (*known, "</s>")]
        _, state = self.encoder.run(self.weights["enc_emb"][letters], lengths=lengths)

        phonemes: list[list[str]] = [[] for _ in words]
        tokens, ended = np.full(len(words), START), np.zeros(len(words), bool)
        while not ended.all() and max(map(len, phonemes)) < 20 + 2 * len(letters):
            y, state = self.decoder.run(self.weights["dec_emb"][tokens][None], state)
            tokens = (y[0] @ self.weights["fc_w"].T + self.weights["fc_b"]).argmax(1)
            ended |= tokens == END
            for n in np.flatnonzero(~ended):
                phonemes[n].append(PHONEMES[tokens[n]])
        return phonemes


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*", default=["hello", "network", "activationist"])
    words = parser.parse_args().words
    for word, phonemes in zip(words, Pronouncer()(words), strict=True):
        print(word.ljust(max(map(len, words))), *phonemes)


if __name__ == "__main__":
    main()
