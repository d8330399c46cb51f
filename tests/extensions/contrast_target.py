"""A custom target: the logit margin of a class over the class at `FOIL_INDEX`."""

from conceptrt.engine import Target

FOIL_INDEX = 1


class ContrastTarget(Target):
    def compute_score(self, outputs):
        return outputs[..., self.class_index] - outputs[..., FOIL_INDEX]

    def is_correct(self, outputs):
        return bool(outputs.argmax() == self.class_index)

    @property
    def gradient_seed(self):
        return {FOIL_INDEX: -1} | {self.class_index: 1}

    def is_baseline(self, class_index):
        return class_index == FOIL_INDEX
