import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.data.hierarchy import load_hierarchy
from conceptrt.export.errors import InputError

LABELS = ["cat", "dog", "hen", "bus", "no", "007"]
SYNSETS = {
    "zebra": "n02391049",
    "springer": "n02102040",
    "goldfinch": "n01531178",
    "tench": "n01440764",
    "garbage truck": "n03417042",
    "canoe": "n02951358",
    "wading crane": "n02012849",
    "lifting crane": "n03126707",
    "not in the table": "n00000001",
}


def make_class_finder(labels):
    return ({str(i): i for i in range(len(labels))} | {label: i for i, label in enumerate(labels)}).get


def build_hierarchy(source):
    return load_hierarchy(source, LABELS, None, make_class_finder(LABELS))


def load_hierarchy_text(directory, text, name="h.yaml"):
    (directory / name).write_bytes(text.encode())
    return build_hierarchy(directory / name)


def get_names(nodes):
    return [node.name for node in nodes]


@pytest.fixture(scope="module")
def wordnet():
    return load_hierarchy(None, list(SYNSETS), list(SYNSETS.values()), make_class_finder(list(SYNSETS)))


@pytest.mark.parametrize(
    ("name", "class_indices"),
    [
        ("Mammal", {0, 1}),
        ("mammalian", {0, 1}),
        ("n01861778", {0, 1}),
        ("animal", {0, 1, 2, 3, 6}),
        ("carnivore", {1}),
        ("domestic_animal", {1}),  # The dog's second parent.
        ("vehicle", {4, 5}),
        ("whole", set(range(8))),
        ("crane (wading bird)", {6}),
        ("springer", {1}),
        ("not in the table", {8}),
    ],
)
def test_wordnet_finds_concept_by_any_name(wordnet, name, class_indices):
    node = wordnet.find_concept(name)
    assert node.class_indices == class_indices
    assert wordnet.find_concept(node.name) == node


def test_ambiguous_word_lists_senses(wordnet):
    with pytest.raises(InputError, match=r"(?s)wading bird.*n02012849.*lifting device.*n03126707"):
        wordnet.find_concept("crane")


def test_unknown_word_gets_suggestions(wordnet):
    with pytest.raises(InputError, match="Did you mean 'mammal'"):
        wordnet.find_concept("mamal")


def test_default_concepts_form_tree_of_familiar_names(wordnet):
    selected = wordnet.select_concepts(dict.fromkeys(range(6), 30), 20, 16)
    parents = wordnet.find_parents(selected)
    expected = {"animal": None, "vehicle": None, "mammal": "animal", "bird": "animal", "dog": "mammal"}
    assert parents.items() >= (expected | {"zebra": "mammal"}).items()
    assert len({node.class_indices & set(range(6)) for node in selected}) == len(selected)


def test_default_concepts_respect_min_image_count(wordnet):
    assert get_names(wordnet.select_concepts(dict.fromkeys(range(5), 30), 50, 16)) == ["animal", "mammal"]


def test_flat_hierarchy_has_concept_per_class():
    assert get_names(build_hierarchy(None).select_concepts({0: 5, 1: 9, 2: 7, 3: 1}, 5, 2)) == ["dog", "hen"]
    assert get_names(build_hierarchy(None).select_concepts({0: 5}, 5, 2)) == ["cat"]
    assert build_hierarchy(None).select_concepts({0: 4}, 5, 2) == []


def test_duplicate_labels_get_distinct_names():
    hierarchy = load_hierarchy(None, ["crane", "crane"], None, lambda name: None)
    assert get_names(hierarchy.select_concepts({0: 1, 1: 1}, 1, 2)) == ["crane (class 0)", "crane (class 1)"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.yaml", "animal:\n  pet: [cat, dog]\n  hen:\nother: [no, 007]"),
        ("h.yml", "\ufeffPet: [0, 1]\r\n\r\nanimal: [pet, hen]\r\nother:\r\n- no\r\n- 007\r\n"),
        ("h.yaml", "- animal:\n  - pet: {cat: ~, dog: []}\n  - hen\n- other: [no, 007]"),
        ("h.yaml", "x: &x {pet: [cat, dog]}\nanimal: {<<: *x, hen: null}\nother: [no, 007]"),
        ("h.JSON", '{\n\t"animal": [{"pet": [0, "dog"]}, "hen"], "other": {"no": null, "007": {}}}'),
    ],
)
def test_file_layouts_give_same_concepts(tmp_path, name, text):
    hierarchy = load_hierarchy_text(tmp_path, text, name)
    class_sets = [hierarchy.find_concept(word).class_indices for word in ("animal", "pet", "other", "bus")]
    assert class_sets == [{0, 1, 2}, {0, 1}, {4, 5}, {3}]


def test_concept_may_share_name_with_child_class():
    hierarchy = build_hierarchy({"animal": {"dog": ["dog", "cat"]}})
    assert hierarchy.find_concept("dog").class_indices == hierarchy.find_concept("animal").class_indices == {0, 1}
    assert hierarchy.find_concept("1").class_indices == {1}


ALIAS_BOMB = "- &a0 [cat, cat]\n" + "".join(f"- &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25))
INVALID_HIERARCHIES = {
    "Did you mean 'dog'": "pet: [cat, dogg]",
    "defined twice": "pet: [cat]\npet: [dog]",
    "also the model's class 1": "dog: [cat]",
    "under itself": "a: [b, cat]\nb: [a]",
    "recursive": "a: &a [cat, *a]",
    "100,000 items": ALIAS_BOMB,
    "deeper than": "".join(f"c{i}: [c{i + 1}]\n" for i in range(40)) + "c40: [cat]",
    "32 levels": "[" * 2000,
    "defines no concept": "",
    "line 1": "pet: [cat",
    "must be text": "? [cat]\n: dog",
    "not a class": "pet: !!python/object/apply:os.getcwd [nothing]",
}


@pytest.mark.parametrize("cause", INVALID_HIERARCHIES)
def test_invalid_hierarchy_reports_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        load_hierarchy_text(tmp_path, INVALID_HIERARCHIES[cause])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.data())
def test_concepts_are_transitive_and_order_independent(tmp_path_factory, data_strategy):
    children = {}
    for level in range(5):
        children[f"c{level}"] = data_strategy.draw(
            st.lists(st.sampled_from([*LABELS, *children]), min_size=1, max_size=3)
        )

    def find_reachable_classes(name):
        return set().union(*map(find_reachable_classes, children[name])) if name in children else {LABELS.index(name)}

    reversed_children = {name: children[name][::-1] for name in reversed(children)}
    directory = tmp_path_factory.getbasetemp()
    first, second = (
        load_hierarchy_text(directory, yaml.dump(children)),
        load_hierarchy_text(directory, json.dumps(reversed_children), "h.json"),
    )
    assert all(first.find_concept(name).class_indices == find_reachable_classes(name) for name in children)
    image_counts = dict.fromkeys(range(6), 3)
    selected = first.select_concepts(image_counts, 1, 6)
    assert selected == second.select_concepts(image_counts, 1, 6)
    assert first.find_parents(selected) == second.find_parents(selected)


def test_decomposed_accents_equal_composed_ones():
    hierarchy = load_hierarchy({"be\u0301tail": ["cow"]}, ["cat", "cow"], None, {"cow": 1}.get)
    assert hierarchy.find_concept("b\u00e9tail").class_indices == {1}
