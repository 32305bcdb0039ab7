"""The passes of a primitive that can be trained."""

from pydnn.core.values import Choice


class Prop(Choice):
    forward_inference = "forward_inference"
    forward_training = "forward_training"
    backward = "backward"
