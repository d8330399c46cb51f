"""What a run could not check, so that no reader takes a missing warning for reassurance."""

from ..plurals import join_names
from ..results.evaluation import MIN_SLICE_ERRORS
from ..results.result import StoredResult


def list_unchecked(result: StoredResult) -> list[str]:
    """Return a sentence for each thing that `result` could not check."""
    sentences, normal_class = [], result.provenance.settings.get("normal_class")
    if (performance := result.performance) is None:
        sentences.append("Without labels, errors can't be counted, so there is no accuracy and there are no slices.")
    else:
        sparse = [
            item.label
            for item in performance.full_classes
            if item.recall is not None
            and item.iou is None
            and (1 - item.recall) * (item.object_count or item.image_count) < MIN_SLICE_ERRORS - 0.5
        ]
        if sparse:
            sentences.append(
                f"A slice needs {MIN_SLICE_ERRORS} errors in a class, which {join_names(sparse)} didn't have."
            )
        if performance.task == "multilabel" and result.provenance.settings.get("task"):
            sentences.append("Without a ground truth, only the presence of each class was checked, not its place.")
        if (
            performance.task == "classification"
            and result.provenance.settings.get("truth_path")
            and (
                untested := [
                    item.label
                    for item in performance.full_classes
                    if not item.object_removal and item.label != normal_class
                ]
            )
        ):
            sentences.append(f"The ground truth has no object to remove from the images of {join_names(untested)}.")
        if performance.sampled_classes:
            sentences.append(
                "Of the classes that weren't asked for, only a sample was read. Precision is for that mix."
            )
        sentences.append("Failures on kinds of image that aren't among these can't be seen.")
    if result.ace is None:
        return [*sentences, "A shortcut that holds in all of these images causes no errors. An audit looks for those."]
    labels = dict.fromkeys(class_result.label for class_result in result.ace.classes)
    if prevalences := result.min_rare_prevalences:
        limit = max(prevalences.values())
        sentences.append(
            f"A mark on fewer than {limit:.{int(limit < 0.01)}%} of a class's images, or a faint one, can go unnoticed."
        )
    if task := result.provenance.settings.get("task"):
        sentences.append(f"In {task}, a mark on a minority of the images is found only if it causes a slice.")
    elif len(prevalences) < len(labels):
        unsearched = join_names(label for label in labels if label not in prevalences)
        sentences.append(
            f"Rare marks weren't looked for in {unsearched}, for lack of labeled images to paste them into."
        )
    if undecided := [concept.name for concept in result.rare_concepts or () if not concept.significant]:
        sentences.append(f"Pasting {join_names(undecided)} raised the class's score, but too little for a warning.")
    concepts = [concept for item in result.ace.classes for concept in item.concepts if concept.significant]
    if unplaced := [concept.name for concept in concepts if concept.on_object is None]:
        sentences.append(f"For {join_names(unplaced)}, the object can't be told from its surroundings.")
    if any(concept.is_located_by_border for concept in concepts):
        sentences.append(
            "Object and surroundings were told apart by how much of the image's border they hold, which takes a large "
            "mark in the middle for the object. Ground truth or names are surer."
        )
    if left_out := [name.rpartition(" (")[0] for name in result.ace.left_out]:
        sentences.append(f"Concepts weren't looked for in {join_names(left_out)}, for lack of images or groups.")
    return sentences
