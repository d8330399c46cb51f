"""Write engine/data/wordnet.tsv and its license notice from WordNet 3.0.

The table holds the 1,000 ImageNet classes and every ancestor along every is-a path. On Debian, WordNet is
installed with `apt install wordnet-base`.
"""

import argparse
from pathlib import Path

from timm.data.imagenet_info import ImageNetInfo

HYPERNYM_POINTERS = ("@", "@i")
OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "engine" / "data"


def load_tag_counts(wordnet_directory: Path) -> dict[str, int]:
    """Return the frequency of each sense key in the corpus that WordNet's authors tagged."""
    lines = (wordnet_directory / "cntlist.rev").read_text(encoding="ascii").splitlines()
    return {key: int(count) for key, _, count in map(str.split, lines)}


def parse_synset(line: str, counts: dict[str, int]) -> tuple[list[str], list[tuple[str, int]], str]:
    """Return the parents, the words with their tag counts, and the gloss of a `line` of data.noun (wndb(5))."""
    head, _, gloss = line.partition(" | ")
    _, lex_filenum, _, word_count, *rest = head.split()
    end = 2 * int(word_count, 16)
    words = [
        (word.replace("_", " "), counts.get(f"{word.lower()}%1:{lex_filenum}:{int(lex_id, 16):02d}::", 0))
        for word, lex_id in zip(rest[:end:2], rest[1:end:2], strict=True)
    ]
    pointers = zip(rest[end + 1 :: 4], rest[end + 2 :: 4], strict=True)
    return (
        [f"n{offset}" for symbol, offset in pointers if symbol in HYPERNYM_POINTERS],
        words,
        gloss.split(";")[0].strip(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", nargs="?", type=Path, default=Path("/usr/share/wordnet"))
    wordnet_directory = parser.parse_args().wordnet
    lines = (wordnet_directory / "data.noun").read_text(encoding="ascii").splitlines()
    notice = [line.strip().partition(" ")[2] for line in lines if line.startswith(" ")]
    synsets = {f"n{line[:8]}": line for line in lines if not line.startswith(" ")}
    counts = load_tag_counts(wordnet_directory)

    rows: dict[str, str] = {}
    pending = list(ImageNetInfo("imagenet-1k").label_names())
    while pending:
        if (synset := pending.pop()) not in rows:
            parents, words, gloss = parse_synset(synsets[synset], counts)
            word_counts = "|".join(f"{word}:{count}" for word, count in words)
            rows[synset] = "\t".join([synset, " ".join(parents), word_counts, gloss])
            pending += parents

    table = ["id\tparents\twords\tgloss", *sorted(rows.values())]
    preface = ["wordnet.tsv is an extract of WordNet 3.0, which comes with this notice.", ""]
    for name, content in [("wordnet.tsv", table), ("wordnet-licence.txt", preface + notice)]:
        (OUTPUT_DIRECTORY / name).write_text("\n".join(content) + "\n", encoding="ascii", newline="\n")


if __name__ == "__main__":
    main()
