"""The cfg parser: syntax variants, error messages and overrides."""

import random
import re

import pytest

from cmbn import InputError
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_batch, override_classes, override_size, rescale_schedule, to_darknet_config

from helpers import SMALL_CFG, make_small_config


def get_settings(config):
    return config.net, [(node.layer, node.sources, node.shape) for node in config.nodes]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace("=", " =\t").replace("\n", " \n\n"),
        lambda text: text.replace("[convolutional]", "[Conv]").replace("filters", "Filters").replace("mish", "Mish"),
        lambda text: "; note\n" + text.replace("\n", " # note, with=signs [too]\n"),
        lambda text: text.replace("mask=0,1", "mask=0,1,").replace("steps=16,18", "steps=16.0,18.0"),
        lambda text: text.replace("batch_normalize=2", "batch_normalize=2\nbatch_normalize=2"),
        lambda text: text.replace("[net]", "[net]\nangle=0\nchannels=3\nletter_box=0"),
    ],
)
def test_load_config_ignores_syntax_variants(transform, tmp_path):
    (tmp_path / "typed.cfg").write_bytes(transform(SMALL_CFG).encode())
    config = load_config("typed.cfg")
    config.check_trainable()
    assert get_settings(config) == get_settings(make_small_config()) == get_settings(make_small_config(config.text()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_normalize=2", "batch_normalization=1", "unknown key. Did you mean batch_normalize?"),
        ("activation=mish", "activation=mishh", "Did you mean mish?"),
        ("[maxpool]", "[maxpol]", "Did you mean maxpool?"),
        ("filters=16", "filters=1e3", "expected an integer"),
        ("filters=16", "filters=0", "expected 1 or more"),
        ("filters=16", "filters 16", "expected [section] or key=value"),
        ("learning_rate=0.002", "learning_rate=0,002", "expected a number"),
        ("learning_rate=0.002", "learning_rate=nan", "expected a number"),
        ("width=64", "width=60", "stride, 8, must divide it. Use 56 or 64."),
        ("from=-2", "from=9", "this is layer 4, so it can read 0 to 3"),
        ("from=-2", "from=0", "joins layers of different sizes, 8x8x32 and 32x32x16"),
        ("pad=1", "groups=2", "must divide both the 3 input channels"),
        ("pad=1", "xnor=1", "xnor=1: this key is not supported"),
        ("mask=0,1", "mask=1,2", "anchors are numbered 0 to 1"),
        ("anchors=12,12, 24,24", "anchors=12,12,24", "num=2 needs 4 numbers, not 3"),
    ],
)
def test_parse_config_error_names_line_and_fix(old, new, message):
    line = SMALL_CFG.split("\n").index(old) + 1
    with pytest.raises(InputError, match=rf"^small\.cfg:{line}: .*{re.escape(message)}"):
        make_small_config(SMALL_CFG.replace(old, new, 1))


def test_parse_config_lists_all_errors():
    with pytest.raises(InputError) as error:
        make_small_config(SMALL_CFG.replace("leaky", "leeky").replace("hue", "heu"))
    assert len(str(error.value).splitlines()) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        (SMALL_CFG.encode("utf-16"), "not UTF-8"),
        (b"", "starts with"),
        (b"[net]\nwidth=32\nheight=32", "not a detector"),
        (SMALL_CFG.replace("filters=32", "filters=99999").encode(), "parameters. The limit"),
    ],
)
def test_load_config_identifies_invalid_file(content, message, tmp_path):
    (tmp_path / "x.cfg").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config("x.cfg")


def test_check_heads_suggests_filter_count():
    config = make_small_config(SMALL_CFG.replace("classes=3", "classes=5"))
    with pytest.raises(InputError, match=r"filters=16: .* Set filters=20, that is 2 \* \(5 \+ 5\)"):
        config.check_heads()


def test_override_classes_resizes_filters():
    assert override_classes(make_small_config(), 7).nodes[-1].shape.channels == 24


def test_check_trainable_rejects_conflicting_batch_lines():
    config = make_small_config(SMALL_CFG.replace("batch=4", "batch=1\nbatch=4"))
    assert config.net.batch == 1
    with pytest.raises(InputError, match=r"small.cfg:2: \[net\] batch=1: small.cfg:3 says 4 .* --batch"):
        config.check_trainable()
    override_batch(config, 4, None).check_trainable()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("subdivisions=2", "subdivisions=3", "Use subdivisions=2, or batch=3 or batch=6"),
        ("scales=.1,.1", "scales=.1", "one scale for each step"),
        ("policy=steps", "", "without the line policy=steps"),
        ("max_batches=20", "", "iteration count is 0"),
        ("hue=.1", "dynamic_minibatch=1", "training does not support"),
    ],
)
def test_check_trainable_rejects_training_only_errors(old, new, message):
    config = make_small_config(SMALL_CFG.replace(old, new))
    with pytest.raises(InputError, match=message):
        config.check_trainable()


def test_check_trainable_rejects_bn_on_one_value():
    config = override_batch(override_size(make_small_config(), 8), 4, 4)
    config.check_trainable()
    with pytest.raises(InputError, match="one value per channel"):
        to_darknet_config(config).check_trainable()


def test_rescale_schedule_scales_warmup_and_steps():
    longer = rescale_schedule(make_small_config(), 200).net
    assert (longer.max_batches, longer.burn_in, longer.steps) == (200, 20, (160, 180))


def test_override_batch_does_not_increase_mini_batch():
    assert [override_batch(make_small_config(), batch, None).net.mini_batch for batch in (64, 3, 1)] == [2, 1, 1]


def test_override_size_updates_shapes():
    assert override_size(make_small_config(), (96, 32)).nodes[-1].shape[:3] == (16, 4, 12)


def test_to_darknet_config_marks_cmbn_with_cbn_key():
    marked = to_darknet_config(make_small_config(), keep_cmbn=True)
    assert "batch_normalize=2" not in marked.text()
    assert (marked.nodes[0].layer.norm, to_darknet_config(marked).nodes[0].layer.norm) == ("cmbn", "bn")


def test_parse_config_raises_only_input_error_when_fuzzed():
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(1500):
        text = list(SMALL_CFG)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text[start : start + rng.choice((0, 1, 1, 30))] = rng.choice([*"0123456789-.,=[]#\n", "", "99999999"])
        try:
            config = make_small_config("".join(text))
            config.check_heads()
            config.check_trainable()
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 1500


def test_parse_config_lowers_num_to_the_anchor_count():
    config = make_small_config(SMALL_CFG.replace("num=2", "num=3"))
    assert (get_settings(config), config.text()) == (get_settings(make_small_config()), make_small_config().text())


@pytest.mark.parametrize("mask", ["mask=1,2", ""])
def test_parse_config_rejects_num_when_a_missing_anchor_is_used(mask):
    with pytest.raises(InputError, match=r"num=3 needs 6 numbers, not 4\. Add the missing anchors, or lower num"):
        make_small_config(SMALL_CFG.replace("num=2", "num=3").replace("mask=0,1", mask))
