"""pycocotools as the oracle for detection metrics."""

import copy

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def evaluate_with_pycocotools(content, results):
    """Return the accumulated `COCOeval` at IoU 0.5 of the non-empty `results` on the COCO file `content`."""
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}} | copy.deepcopy(content)
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.params.iouThrs, evaluation.params.maxDets = [0.5], [100]
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def get_average_precision(evaluation):
    """Return the average precision of each category, by ascending ID; NaN for one without objects."""
    values = evaluation.eval["precision"][0, :, :, 0, 0].mean(axis=0)
    values[values < 0] = float("nan")
    return values
