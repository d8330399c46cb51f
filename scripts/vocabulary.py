"""Write engine/naming/vocabulary.txt: common nouns for visible objects, and auditing terms.

The sources are WordNet 3.0 (Debian: `apt install wordnet-base`), the ImageNet class names, which are also
from WordNet, and auditors-words.txt. BERT's vocabularies (Apache-2.0) only select the nouns in common use.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer
from wordnet_table import load_tag_counts, parse_synset

from conceptrt.export.labels import load_imagenet_labels

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "engine" / "naming" / "vocabulary.txt"
# WordNet's lexicographer files for animals, artifacts, body parts, food, natural objects and plants. People
# are excluded, since a guess at a person's occupation or origin is not a visual description.
VISIBLE_CATEGORIES = {"05", "06", "08", "13", "17", "20"}
ANIMAL_CATEGORY = "05"
USAGE_DOMAIN_POINTER = " ;u "  # slang, slurs and trade names
# Offensive or sensitive words, which must never be suggested.
BLOCKED_WORDS = {
    *("anus", "ass", "bitch", "bosom", "breast", "butt", "clit", "cock", "concentration camp", "corpse", "crotch"),
    *("cum", "dead body", "erection", "gas chamber", "groin", "human race", "nipple", "nude", "penis", "pussy"),
    *("semen", "sperm", "vagina", "womb"),
}
MIN_DEPTH = 5  # shallower synsets are generic, such as "object" and "structure"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", nargs="?", type=Path, default=Path("/usr/share/wordnet"))
    wordnet_directory = parser.parse_args().wordnet
    synsets = {f"n{line[:8]}": line for line in read_data_lines(wordnet_directory / "data.noun")}
    counts, common_words = load_tag_counts(wordnet_directory), load_common_words()
    noun_counts, non_noun_counts = Counter(), Counter()
    for key, count in counts.items():
        (noun_counts if "%1" in key else non_noun_counts)[key.partition("%")[0]] += count
    # Without tag counts, a noun that is also an adjective or adverb is more likely used as one.
    modifiers = {
        line.split()[0] for pos in ("adj", "adv") for line in read_data_lines(wordnet_directory / f"index.{pos}")
    }

    def compute_depth(synset: str) -> int:
        return 1 + max(map(compute_depth, parse_synset(synsets[synset], counts)[0]), default=0)

    words = set()
    for lemma, _, sense_count, *rest in map(str.split, read_data_lines(wordnet_directory / "index.noun")):
        primary_synset, word = "n" + rest[-int(sense_count)], lemma.replace("_", " ")
        line, noun_count = synsets[primary_synset], noun_counts[lemma]
        if (
            line.split()[1] in VISIBLE_CATEGORIES
            and USAGE_DOMAIN_POINTER not in line
            and re.fullmatch(r"[a-z]{3,}( [a-z]+)?", word)
            and word in dict(parse_synset(line, counts)[1])
            and all(part in common_words for part in word.split())
            and (noun_count >= 2 or not (" " in word or word in modifiers or word.endswith(("ing", "s"))))
            and 2 * noun_count >= non_noun_counts[lemma]
            and compute_depth(primary_synset) >= MIN_DEPTH
        ):
            words.add(word)
    # Hundreds of breeds and species would crowd out "dog" and "bird".
    for name, synset in zip(load_imagenet_labels().names, load_imagenet_labels().synsets or (), strict=True):
        word, category = name.partition(",")[0], synsets[synset].split()[1]
        if (
            category in VISIBLE_CATEGORIES
            and word.islower()
            and (
                category != ANIMAL_CATEGORY or word in common_words or (" " not in word and compute_depth(synset) < 15)
            )
        ):
            words.add(word)
    audit_lines = Path(__file__).with_name("auditors-words.txt").read_text().splitlines()
    words |= {word for line in audit_lines if not line.startswith("#") for word in line.split(", ")}
    notice = "# Written by scripts/vocabulary.py, mostly from WordNet 3.0: see engine/data/wordnet-licence.txt."
    OUTPUT_PATH.write_text("\n".join([notice, *sorted(words - BLOCKED_WORDS, key=str.lower)]) + "\n", newline="\n")


def load_common_words() -> set[str]:
    """Return BERT's tokens, except those that occur only capitalized, which are mostly proper nouns."""
    cased, uncased = (
        set(Tokenizer.from_pretrained(f"google-bert/bert-base-{casing}").get_vocab()) for casing in ("cased", "uncased")
    )
    return cased | {word for word in uncased if word.capitalize() not in cased}


def read_data_lines(path: Path) -> list[str]:
    """Return the lines of the WordNet file at `path`, without its license header."""
    return [line for line in path.read_text(encoding="ascii").splitlines() if not line.startswith(" ")]


if __name__ == "__main__":
    main()
