"""Write export/imagenet.tsv: the WordNet id and names of each ILSVRC 2012 class, from timm's tables."""

from pathlib import Path

from timm.data.imagenet_info import ImageNetInfo

HEADER = """\
# The classes of ILSVRC 2012 (Russakovsky et al., 2015) in index order. Written by scripts/imagenet_labels.py.
# Ids and names are from WordNet 3.0, Copyright 2006 by Princeton University. All rights reserved.
"""


def main() -> None:
    info = ImageNetInfo("imagenet-1k")
    rows = [f"{synset}\t{info.label_name_to_description(synset)}\n" for synset in info.label_names()]
    (Path(__file__).parents[1] / "export" / "imagenet.tsv").write_text(HEADER + "".join(rows), "utf-8")


if __name__ == "__main__":
    main()
