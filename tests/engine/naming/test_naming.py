"""`name` and `search`, with an encoder of fixed weights and, on real images, with SigLIP."""

import shutil
import socket

import pytest
from support.browser import open_report
from support.demo import TAINTED_MODEL_PATH, write_class_directories
from support.encoder import write_encoder
from support.runs import dump_findings
from typer.testing import CliRunner

from conceptrt.engine import InputError, ModelError, audit, hint, load, name, search
from conceptrt.engine.cli.application import app


@pytest.fixture(autouse=True)
def isolate_cache(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("CONCEPTRT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("naming")
    write_encoder(directory / "encoder")
    audit(TAINTED_MODEL_PATH, write_class_directories(directory / "photos", 40), classes=["boat", "tree"]).save(
        directory / "run"
    )
    return directory


@pytest.fixture(scope="module")
def named_result(directory):
    return name(load(directory / "run"), encoder=directory / "encoder", cache_dir=None)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_watermark_concept_and_neuron_are_named(named_result):
    concept = named_result.ace.classes[0].concepts[0]
    assert (concept.name, concept.words[0]) == ("boat-1", "watermark")
    assert concept.neurons.responsible[0].words[0] == "watermark"


def test_concept_below_threshold_gets_no_words(named_result):
    _, tree = named_result.ace.classes
    assert [concept.words for concept in tree.concepts] == [[]] * len(tree.concepts)


def test_report_presents_words_as_suggestions(named_result):
    assert "boat-1 (perhaps “watermark”)" in named_result.findings()[0]
    assert "suggestions by the image–text model wired" in named_result.to_html()


def test_class_name_similarity_sets_on_object(directory):
    run = load(directory / "run")
    run.ace.classes[0].label = "watermark"
    watermarked, tree = name(run, encoder=directory / "encoder").ace.classes
    assert [watermarked.concepts[0].on_object, watermarked.concepts[-1].on_object] == [True, False]
    assert {concept.named_as_object for concept in tree.concepts} == {None}


@pytest.fixture
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("unexpected network connection"))


@pytest.mark.usefixtures("no_network")
def test_command_only_adds_words_to_run(directory, named_result, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    assert "watermark" in invoke_cli("name", run, "--encoder", directory / "encoder").output
    before, after = load(directory / "run"), load(run)
    assert after == named_result
    assert "perhaps “watermark”" in (run / "report.html").read_text()
    assert (after.pictures, after.provenance, after.evidence) == (before.pictures, before.provenance, before.evidence)


@pytest.mark.usefixtures("no_network")
def test_command_renames_with_recorded_encoder_and_custom_vocabulary(named_result, tmp_path):
    named_result.save(run := tmp_path / "run")
    (tmp_path / "vocabulary.txt").write_text("Stempel\nruler\n")
    invoke_cli("name", run, "--vocabulary", tmp_path / "vocabulary.txt")
    assert load(run).ace.classes[0].concepts[0].words == ["Stempel"]


def invoke_audit(directory, output_directory, *options):
    classes = ["--class", "boat", "--class", "tree"]
    return invoke_cli("audit", TAINTED_MODEL_PATH, directory / "photos", *classes, "-o", output_directory, *options)


def test_audit_without_names_suggests_name_command(directory, tmp_path):
    stdout = invoke_audit(directory, tmp_path / "out").stdout
    assert stdout.splitlines()[-1].endswith(f"conceptrt name {tmp_path / 'out'}")
    assert not (tmp_path / "cache").exists()


def test_audit_with_names_matches_name(directory, named_result, tmp_path):
    stdout = invoke_audit(directory, tmp_path / "out", "--names", "--encoder", directory / "encoder").stdout
    assert "conceptrt name" not in stdout
    assert dump_findings(load(tmp_path / "out")) == dump_findings(named_result)


def test_hint_neurons_are_named_from_recorded_images(directory):
    result = name(hint(TAINTED_MODEL_PATH, directory / "photos", concepts="boat"), encoder=directory / "encoder")
    assert "watermark" in [word for neuron in result.hint.concepts[0].responsible for word in neuron.words]


@pytest.fixture(scope="module")
def search_directory(directory):
    """The output of the `search` command for the watermark, on a run that has no names."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CONCEPTRT_CACHE", str(directory / "cache"))
        options = ["--encoder", directory / "encoder", "-o", directory / "search"]
        invoke_cli("search", directory / "run", "a Watermark", *options)
    return directory / "search"


def test_search_returns_matching_concept_neurons_and_images(search_directory, named_result):
    section, watermark = load(search_directory).search, named_result.ace.classes[0].concepts[0]
    top_match = section.concepts[0]
    assert (top_match.name, top_match.share, top_match.is_match) == ("boat-1", watermark.share, True)
    assert not any(match.is_match for match in section.concepts if match.label == "tree")
    assert watermark.neurons.responsible[0].index in [match.index for match in section.neurons]
    assert {match.path.split("/")[-2] for match in section.photos} == {"boat"}


def test_stored_embeddings_give_same_similarity(search_directory, named_result):
    expected = load(search_directory).search.concepts[0].similarity
    assert search(named_result, "a watermark").search.concepts[0].similarity == pytest.approx(expected)


def test_search_report_shows_matching_images(search_directory):
    with open_report(search_directory / "report.html") as page:
        assert "matches boat-1" in page.inner_text(".summary")
        assert page.locator(".tile").count() == len(load(search_directory).search.photos) > 5


def test_search_without_match_reports_caveat(named_result):
    result = search(named_result, "ruler")
    assert not result.search.photos
    assert "doesn't show that the model ignores it" in result.findings()[0]


def test_run_without_images_is_rejected(named_result):
    with pytest.raises(InputError, match="without its images"):
        name(named_result.without_photos(), model=TAINTED_MODEL_PATH)


def test_blank_query_is_rejected(named_result):
    with pytest.raises(InputError, match="Give a text"):
        search(named_result, "  ")


def test_missing_encoder_is_rejected(named_result, tmp_path):
    with pytest.raises(ModelError, match="no encoder at"):
        name(named_result, encoder=tmp_path / "absent")


def test_incomplete_encoder_is_rejected(directory, named_result, tmp_path):
    (shutil.copytree(directory / "encoder", tmp_path / "incomplete") / "text.onnx").unlink()
    with pytest.raises(ModelError, match=r"lacks text\.onnx"):
        name(named_result, encoder=tmp_path / "incomplete")


@pytest.mark.real
def test_siglip_names_and_finds_zebra_stripes(data):
    fast_options = {"max_photos": 40, "settings": {"evidence_photos": 4, "random_sets": 2}}
    result = audit("timm:resnet18.a1_in1k", data / "classes", classes="zebra", names=True, **fast_options)
    top_concept, *other_concepts = result.ace.classes[0].concepts
    assert (top_concept.words[:2], top_concept.on_object) == (["zebra", "stripes"], True)
    background_words = {
        word for concept in other_concepts if concept.named_as_object is False for word in concept.words
    }
    assert False in [concept.named_as_object for concept in other_concepts]
    assert background_words.isdisjoint(["zebra", "stripes"])
    assert search(result, "black and white stripes").search.concepts[0].name == top_concept.name
