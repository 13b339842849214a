"""Which anchors the heads' masks use, and overrides that keep anchors and masks consistent."""

from collections.abc import Mapping

from .config import Config, Node
from .heads import Yolo
from .overrides import override_layers


def get_used_anchor_indices(config: Config) -> list[int]:
    """Return the indices of the last head's anchors that any head of `config` predicts."""
    used = {index for head in config.heads.values() for index in head.anchor_mask}
    return [index for index in range(len(config.last_head.sizes)) if index in used]


def drop_unused_anchors(config: Config) -> Config:
    """Remove the anchors that no mask of `config` uses. Decoding is unchanged, so weights fit both cfgs.

    A box is assigned to the best of all anchors. If no head predicts that one, the box may never be learned.
    """
    used = {index for head in config.heads.values() for index in head.anchor_mask}

    def get_overrides(_: int, node: Node) -> Mapping[str, object]:
        if not isinstance(head := node.layer, Yolo) or used.issuperset(range(len(head.sizes))):
            return {}
        kept = [index for index in range(len(head.sizes)) if index in used]
        anchors = [f"{side:g}" for index in kept for side in head.sizes[index]]
        return {"anchors": anchors, "num": len(kept), "mask": [kept.index(index) for index in head.anchor_mask]}

    return override_layers(config, get_overrides)


def copy_anchors(config: Config, source: Config) -> Config:
    """Give each head of `config` the anchors and mask of the same head in `source`, if it predicts as many."""

    def get_overrides(index: int, node: Node) -> Mapping[str, object]:
        head, source_head = node.layer, source.heads.get(index)
        if isinstance(head, Yolo) and source_head and len(source_head.anchor_mask) == len(head.anchor_mask):
            return {"anchors": source_head.anchors, "num": source_head.num, "mask": source_head.anchor_mask}
        return {}

    return override_layers(config, get_overrides)
