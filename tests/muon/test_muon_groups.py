"""`muon_groups` on torch's own layers, and on real architectures built from small configs."""

import copy
import cProfile
import fnmatch
import importlib
import os
import pstats
import random
import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import run_python
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

from torch_ext_optim import Muon, explain_muon_groups, muon_groups

# Where CI is set, a missing library must fail and not skip.
load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
pytestmark = pytest.mark.filterwarnings("error:muon_groups")

MUON = {"use_muon": True}
CONVOLUTION = {"use_muon": True, "flatten": True}
STACK = {"use_muon": True, "flatten": False}
ADAMW = {"use_muon": False}
VECTOR = {"use_muon": False, "weight_decay": 0.0}


def keys_by_name(model, **arguments):
    """Each parameter's group keys. Also checks what must hold for every model."""
    groups = muon_groups(model, **arguments)
    assert all(type(group) is dict and group["params"] for group in groups)
    rules = [group["use_muon"] for group in groups]
    assert rules == sorted(rules, reverse=True)
    grouped = [pair for group in groups for pair in zip(group["param_names"], map(id, group["params"]))]
    trainable = [(name, id(param)) for name, param in model.named_parameters() if param.requires_grad]
    assert sorted(grouped) == sorted(trainable)
    return {
        name: {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in groups
        for name in group["param_names"]
    }


def adamw_matrices(model, **arguments):
    """The names of AdamW's parameters, apart from the vectors."""
    keys = keys_by_name(model, **arguments)
    assert all(keys[name] == VECTOR for name in keys if model.get_parameter(name).ndim < 2)
    return {name for name in keys if keys[name] == ADAMW}


def around(**layers):
    """A model with these layers, a hidden matrix and a head."""
    return nn.ModuleDict({**layers, "hidden": nn.Linear(8, 8), "head": nn.Linear(8, 3)})


def holding(*shape):
    return nn.ParameterDict({"weight": torch.zeros(shape)})


@pytest.mark.parametrize(
    ("layer", "keys"),
    [
        (nn.Linear(4, 6), MUON),
        (nn.Linear(4, 6, dtype=torch.complex64), ADAMW),
        (nn.Embedding(40, 6), ADAMW),
        (nn.EmbeddingBag(40, 6), ADAMW),
        (nn.LayerNorm(6), VECTOR),
        (nn.Conv1d(1, 6, 3), CONVOLUTION),
        (nn.Conv3d(4, 6, 1), CONVOLUTION),
        (nn.Conv2d(4, 6, 3, groups=2), {**CONVOLUTION, "split_sizes": (3, 3)}),
        (nn.Conv2d(4, 8, 3, groups=4), ADAMW),
        (nn.ConvTranspose2d(4, 6, 3), {**CONVOLUTION, "transposed": True}),
        (nn.ConvTranspose2d(8, 8, 3, groups=8), ADAMW),
        (nn.ConvTranspose1d(4, 6, 3, groups=2), ADAMW),
        (holding(2, 8), ADAMW),
        (nn.Linear(4, 1), ADAMW),
        (nn.Linear(1, 4), ADAMW),
        (nn.Conv1d(1, 6, 1), ADAMW),
        (nn.Conv2d(4, 2, 3, groups=2), ADAMW),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_weight_goes_by_its_module(layer, keys):
    assert keys_by_name(around(layer=layer))["layer.weight"] == keys


@pytest.mark.parametrize(
    ("layer", "as_matrices"),
    [
        (nn.Conv2d(4, 48, 3, groups=2), lambda weight: weight.reshape(2, 24, 18)),
        (nn.ConvTranspose2d(4, 6, 3), lambda weight: weight.reshape(1, 4, 54).mT),
    ],
    ids=["grouped", "transposed"],
)
def test_a_convolution_moves_as_its_linear_maps_would(layer, as_matrices):
    start = layer.weight.detach().clone()
    layer.weight.grad = torch.randn_like(start)
    matrices = [nn.Parameter(matrix.clone()) for matrix in as_matrices(start)]
    for matrix, grad in zip(matrices, as_matrices(layer.weight.grad)):
        matrix.grad = grad.clone()
    Muon(muon_groups(around(layer=layer)), lr=0.1).step()
    torch.optim.Muon(matrices, lr=0.1).step()
    got, want = as_matrices(layer.weight), torch.stack(matrices)
    assert (got - want).norm() < 0.05 * (want - as_matrices(start)).norm()  # torch iterates in bf16.


def test_attention_projections_go_to_muon():
    model = around(
        fused=nn.MultiheadAttention(8, 2), apart=nn.MultiheadAttention(8, 2, kdim=4, add_bias_kv=True)
    )
    assert adamw_matrices(model) == {"apart.bias_k", "apart.bias_v", "head.weight"}


def test_tied_weights_appear_once_and_go_to_adamw_if_any_use_does():
    model = around(tied=nn.Linear(8, 20), table=nn.Embedding(20, 8), twin=nn.Linear(8, 8), own=holding(2, 8))
    model.table.weight = model.tied.weight
    model.twin.weight = model.hidden.weight
    model.own["weight"] = model.head.weight
    assert adamw_matrices(model) == {"tied.weight", "own.weight"}
    assert keys_by_name(model, overrides={"table.*": {"lr": 1.0}})["tied.weight"] == {**ADAMW, "lr": 1.0}


def test_a_frozen_head_is_left_out_and_no_other_layer_takes_its_place():
    model = around()
    model.head.requires_grad_(False)
    assert keys_by_name(model) == {"hidden.weight": MUON, "hidden.bias": VECTOR}
    with pytest.raises(ValueError, match="no trainable parameters"):
        muon_groups(model.requires_grad_(False))


def test_a_declared_head_need_not_come_last_and_a_head_added_around_it_counts_too():
    inner = around()
    inner.get_output_embeddings = lambda: inner.hidden
    assert adamw_matrices(inner) == {"hidden.weight"}
    assert adamw_matrices(nn.Sequential(inner)) == {"0.hidden.weight"}
    assert adamw_matrices(nn.Sequential(inner, nn.Linear(3, 1))) == {"0.hidden.weight", "1.weight"}


def blocks(count):
    return [nn.TransformerEncoderLayer(8, 2, 16) for _ in range(count)]


def test_every_stage_of_a_pipeline_routes_as_the_whole_model_does():
    layers = [nn.Embedding(20, 8), *blocks(3), nn.LayerNorm(8), nn.Linear(8, 20)]
    whole = keys_by_name(nn.Sequential(*layers))
    assert adamw_matrices(nn.Sequential(*layers)) == {"0.weight", "5.weight"}
    for start in range(4):
        for stop in range(max(start + 1, 2), 7):
            stage = nn.Sequential()
            for number in range(start, stop):
                stage.add_module(str(number), layers[number])
            assert keys_by_name(stage).items() <= whole.items(), (start, stop)


class Dense(nn.Sequential):
    def __init__(self, *widths):
        super().__init__(*map(nn.Linear, widths, widths[1:]))


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (Dense(8, 8, 8, 8), {"2"}),
        (nn.Sequential(Dense(8, 8), Dense(8, 8), Dense(8, 3)), {"2.0"}),
        (nn.Sequential(*blocks(2), Dense(8, 32, 8)), {"2.1"}),
        (nn.ModuleList([Dense(8, 32, 8)]), set()),
        (nn.ModuleDict({"block1": Dense(8, 32, 8), "block2": Dense(8, 32, 8)}), set()),
        (nn.Sequential(nn.Linear(4, 8), nn.Conv1d(8, 8, 3), nn.Conv1d(8, 3, 1)), {"2"}),
        (nn.Sequential(nn.Linear(16, 3), nn.Conv1d(4, 8, 3), nn.Conv1d(8, 16, 1)), {"0"}),
        (nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20), *blocks(2)), {"0", "1"}),
        (nn.Sequential(nn.Embedding(20, 8), Dense(8, 20, 8, 20)), {"0", "1.2"}),
        (around(auxiliary=nn.Linear(4, 3)), {"auxiliary", "head"}),
    ],
    ids=[
        "mlp", "mlp of modules", "projection head", "lone block", "named blocks", "narrowing convolution",
        "widening convolution", "early head", "hidden width of a vocabulary", "auxiliary head",
    ],
)  # fmt: skip
def test_heads_are_guessed(model, heads):
    assert adamw_matrices(model) == {f"{name}.weight" for name in heads}


def test_timms_classifier_may_be_several_modules_or_an_mlp_or_nothing():
    model = nn.ModuleDict({"mlp": Dense(8, 16, 3), "second": nn.Conv1d(8, 5, 1), "last": nn.Linear(8, 8)})
    model.get_classifier = lambda: (model.mlp, model.second)
    assert adamw_matrices(model) == {"mlp.1.weight", "second.weight"}
    model.get_classifier = nn.Identity
    assert adamw_matrices(model) == set()


@pytest.mark.parametrize("method", [lambda classes: None, lambda: nn.Linear(8, 3)], ids=["argument", "new"])
def test_a_method_that_only_shares_the_name_of_timms_declares_no_head(method):
    model = around()
    model.get_classifier = method
    assert adamw_matrices(model) == {"head.weight"}


def test_a_head_may_be_as_wide_as_the_config_of_transformers_says():
    class Recogniser(nn.Sequential):
        base_model_prefix, config = "model", SimpleNamespace(vocab_size=20)

    assert adamw_matrices(Recogniser(*blocks(2), nn.Conv1d(8, 20, 1))) == {"2.weight"}


def test_a_linear_layer_may_hold_a_stack_as_in_torchtitan():
    layer = nn.Linear(8, 6)
    layer.weight, layer.bias = nn.Parameter(torch.zeros(4, 2, 6, 8)), nn.Parameter(torch.zeros(4, 2, 6))
    keys = keys_by_name(around(layer=layer))
    assert (keys["layer.weight"], keys["layer.bias"]) == (STACK, ADAMW)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "module.", "*"])
def test_patterns_see_through_wrappers(prefix):
    first, second, third = blocks(3)
    compiled = torch.compile(checkpoint_wrapper(third), backend="eager")
    model = nn.DataParallel(nn.Sequential(first, checkpoint_wrapper(second), compiled))
    assert adamw_matrices(model) == set()
    wrapped = ["0", "1._checkpoint_wrapped_module", "2._orig_mod._checkpoint_wrapped_module"]
    names = {f"module.{block}.linear1.weight" for block in wrapped}
    assert adamw_matrices(model, overrides={f"{prefix}[0-2].linear1.weight": ADAMW}) == names
    assert adamw_matrices(model, overrides=dict.fromkeys(names, ADAMW)) == names


def test_a_module_that_is_only_named_module_is_no_wrapper():
    with pytest.raises(ValueError, match="matches no trainable"):
        muon_groups(around(module=nn.Linear(8, 8)), overrides={"weight": ADAMW})


def test_patterns_match_what_fnmatch_matches():
    model, rng = nn.Sequential(*blocks(3)), random.Random(0)
    names = [name for name, _ in model.named_parameters()]
    for _ in range(200):
        pattern = list(rng.choice(names))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(pattern))
            pattern[at] = rng.choice(["*", "?", f"[.{pattern[at][0]}.]", "[!.x.]", "[].a.]"])
        pattern = "".join(pattern)
        if expected := {name for name in names if fnmatch.fnmatchcase(name, pattern)}:
            keys = keys_by_name(model, overrides={pattern: {"lr": 1.0}})
            assert {name for name in names if "lr" in keys[name]} == expected, pattern


def test_the_work_is_linear_in_layers_embeddings_and_patterns():
    def calls(count):
        layers = [nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2)) for _ in range(count)]
        overrides = {f"*.{number}.0.*": {"lr": 1.0} for number in range(count)}
        with cProfile.Profile() as profile:
            muon_groups(around(layers=nn.ModuleList(layers)), overrides=overrides)
        return pstats.Stats(profile).total_calls

    few = calls(40)  # First, because fnmatch keeps the patterns that it has compiled.
    assert calls(400) < 12 * few


def test_a_layer_named_as_in_peft_does_not_make_the_whole_model_a_head():
    assert adamw_matrices(around(base_layer=nn.Conv2d(3, 8, 3))) == {"head.weight"}


def test_a_parametrized_weight_is_unknown_and_is_not_computed():
    model = around(layer=parametrizations.spectral_norm(nn.Linear(8, 16)))
    before = [buffer.clone() for buffer in model.buffers()]
    with pytest.warns(UserWarning, match="layer.parametrizations.weight.original"):
        assert "layer.parametrizations.weight.original" in adamw_matrices(model)
    assert all(map(torch.equal, before, model.buffers()))
    assert adamw_matrices(model, overrides={"*.original": MUON}) == {"head.weight"}


def test_adamw_keys_reach_only_adamw_and_may_decay_vectors():
    keys = keys_by_name(around(), adamw={"state_bits": 8})
    assert keys["hidden.weight"] == MUON
    assert keys["head.weight"] == {**ADAMW, "state_bits": 8}
    assert keys["head.bias"] == {**VECTOR, "state_bits": 8}
    assert keys_by_name(around(), adamw={"weight_decay": 0.3})["head.bias"]["weight_decay"] == 0.3


def test_overrides_add_up_and_a_changed_rule_brings_its_own_keys():
    model = around(first=nn.Conv1d(4, 4, 3), second=nn.Conv1d(4, 4, 3))
    overrides = {
        "[fs]*.weight": {"split_sizes": [2, 2], "lr": 1.0},
        "first.weight": {"use_muon": False, "lr": 2.0},
        "head.weight": {"use_muon": True, "master_weights": True},
    }
    keys = keys_by_name(model, adamw={"state_bits": 8}, overrides=overrides)
    assert keys["first.weight"] == {**ADAMW, "state_bits": 8, "lr": 2.0}
    assert keys["second.weight"] == {**CONVOLUTION, "split_sizes": [2, 2], "lr": 1.0}
    assert keys["head.weight"] == {**MUON, "master_weights": True}
    assert keys["hidden.weight"] == MUON


def test_alike_parameters_share_a_group():
    model = around(more=nn.Linear(8, 4), table=nn.Embedding(4, 4), own=holding(4, 4))
    groups = muon_groups(model, adamw={"lr": torch.tensor(0.1)})
    assert [len(group["params"]) for group in groups] == [2, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"overrides": {"hidden": {"lr": 1.0}}}, ValueError, "'hidden' in overrides matches no trainable"),
        ({"overrides": {"*.bias": {"split_sizes": (4, 4)}}}, ValueError, "'split_sizes' only .* hidden.bias"),
        ({"overrides": {"hidden.weight": {"betas": (0.9, 0.9)}}}, ValueError, "'betas' only .* go to Muon"),
        ({"overrides": {"head.*": {"momentum": 0.9}}}, ValueError, "'momentum' only .* go to AdamW"),
        ({"overrides": {"head.*": {"Use_Muon": False}}}, ValueError, "'Use_Muon'.* real key is 'use_muon'"),
        ({"overrides": {"head.*": {"cautious": True}}}, ValueError, "unknown key 'cautious'"),
        ({"overrides": {"head.*": {"use_muon": "false"}}}, ValueError, "use_muon must be True or False"),
        ({"overrides": {0: {}}}, TypeError, "must be a string, not 0"),
        ({"overrides": ["head.*"]}, TypeError, "must map patterns to group keys"),
        ({"adamw": {"state_bit": 8}}, ValueError, "'state_bit'.* real key is 'state_bits'"),
        ({"adamw": {"learning_rate": 0.1}}, ValueError, "real key is 'lr'"),
        ({"adamw": {"momentum": 0.9}}, ValueError, "'momentum', which only Muon's groups read"),
        ({"adamw": {"max_grad_norm": 1.0}}, ValueError, "applies to the whole optimizer"),
        ({"overrides": {"hidden.*": {"params": []}}}, ValueError, "cannot set 'params'"),
        ({"overrides": {"hidden.*": False}}, TypeError, "must be a dict of group keys"),
        ({"adamw": {"use_muon": True}}, ValueError, "adamw cannot set 'use_muon'"),
        ({"model": around().parameters()}, TypeError, "the model itself"),
        ({"model": around(lazy=nn.LazyLinear(4))}, ValueError, "lazy.weight has no shape yet"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        muon_groups(**{"model": around(), **arguments})


def test_every_key_of_a_live_group_is_known():
    optimizer = Muon(muon_groups(around()))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
    for group in (*optimizer.param_groups, torch.optim.AdamW([torch.ones(1)]).defaults):
        keys = {
            key: value for key, value in group.items() if key not in ("params", "param_names", "use_muon")
        }
        assert keys_by_name(around(), overrides={"*": keys})["head.weight"] == {**ADAMW, **keys}


def test_a_layout_passes_over_the_biases_that_its_pattern_matches():
    keys = keys_by_name(around(), overrides={"hidden.*": {"split_sizes": (4, 4)}})
    assert (keys["hidden.weight"], keys["hidden.bias"]) == ({**MUON, "split_sizes": (4, 4)}, VECTOR)


def test_the_table_has_a_row_for_each_pattern_of_names():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Conv1d(8, 8, 2), *blocks(2), nn.Linear(8, 3))
    overrides = {"*.in_proj_weight": {"split_sizes": (8, 8, 8)}, "2.linear1.weight": ADAMW}
    assert explain_muon_groups(model, overrides=overrides).splitlines() == [
        "Parameters                   Rule   Layout            Share   Reason",
        "1.weight                     Muon   flattened           8.4%  convolution",
        "*.self_attn.in_proj_weight   Muon   matrix, 3 blocks   25.2%  attention projection, overridden",
        "*.self_attn.out_proj.weight  Muon   matrix              8.4%  linear layer",
        "*.linear2.weight             Muon   matrix             16.8%  linear layer",
        "3.linear1.weight             Muon   matrix              8.4%  linear layer",
        "0.weight                     AdamW  -                  10.5%  embedding",
        "2.linear1.weight             AdamW  -                   8.4%  linear layer, overridden",
        "4.weight                     AdamW  -                   1.6%  head: the last layer",
        "(vectors)                    AdamW  -                  12.3%  vector",
        "Muon gets 67.2% of 1,523 trainable parameters.",
    ]


def test_one_warning_names_large_unknown_parameters_until_an_override_decides():
    model = around(experts=nn.ModuleList([holding(4, 8, 8), holding(4, 8, 8)]), router=holding(4, 8))
    with pytest.warns(UserWarning, match=re.escape("'experts.*.weight' of shape (4, 8, 8). To")) as caught:
        muon_groups(model, overrides={"experts.*": {"lr": 1.0}})
    assert [warning.filename for warning in caught] == [__file__]
    for keys, expected in (({"flatten": False}, {**MUON, "flatten": False}), (ADAMW, ADAMW)):
        assert keys_by_name(model, overrides={"experts.*.weight": keys})["experts.1.weight"] == expected


def test_a_model_with_nothing_for_muon_is_reported():
    with pytest.warns(UserWarning, match="no hidden matrix"):
        assert keys_by_name(nn.Linear(4, 4)) == {"weight": ADAMW, "bias": VECTOR}


def assert_a_step_moves_everything(model, **arguments):
    params = list(model.parameters())
    before = [param.detach().clone() for param in params]
    for param in params:
        param.grad = torch.randn_like(param)
    Muon(muon_groups(model, **arguments), weight_decay=0.0).step()
    assert all(param.isfinite().all() and not param.equal(old) for param, old in zip(params, before))


SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "MixtralForCausalLM": FOUR_EXPERTS,
    "PhimoeForCausalLM": FOUR_EXPERTS,
    "GptOssForCausalLM": {**FOUR_EXPERTS, "head_dim": 8},
    "Llama4ForCausalLM": {**FOUR_EXPERTS, "head_dim": 8, "intermediate_size_mlp": 32},
    "JetMoeForCausalLM": {**FOUR_EXPERTS, "kv_channels": 8},
    "Qwen2MoeForCausalLM": {
        "num_experts": 4,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 8,
    },
}


def build(architecture, **config):
    model_class = getattr(load("transformers"), architecture)
    return model_class(model_class.config_class(**config))


@pytest.mark.slow
class TestRealModels:
    def test_gpt2(self):
        model = build("GPT2LMHeadModel", vocab_size=50, n_embd=16, n_layer=2, n_head=2)
        assert adamw_matrices(model) == {"transformer.wte.weight", "transformer.wpe.weight"}
        muon_keys = [keys for keys in keys_by_name(model).values() if keys["use_muon"]]
        assert muon_keys == [{**MUON, "transposed": True}] * 8
        assert_a_step_moves_everything(model, overrides={"*.c_attn.weight": {"split_sizes": (16, 16, 16)}})

    def test_llama(self):
        model = build("LlamaForCausalLM", **SMALL)
        assert adamw_matrices(model) == {"model.embed_tokens.weight", "lm_head.weight"}

    @pytest.mark.parametrize("architecture", MIXTURES)
    def test_each_expert_is_a_matrix_from_its_inputs_to_its_outputs(self, architecture):
        """An expert's first matrices take the hidden size, 16, and its last gives that size back."""
        model = build(architecture, **SMALL, **MIXTURES[architecture])
        keys = keys_by_name(model)
        stacks = {name: param for name, param in model.named_parameters() if param.ndim == 3}
        stacks = {name: param for name, param in stacks.items() if "conv" not in name}
        assert len(stacks) >= 4
        for name, param in stacks.items():
            assert keys[name].items() >= STACK.items()
            outputs, inputs = (param.mT if keys[name].get("transposed") else param).shape[1:]
            assert (outputs if re.search("down_proj|output_linear", name) else inputs) == 16, name
        assert all(keys[name] == ADAMW for name in keys if name.endswith("_proj_bias"))
        assert_a_step_moves_everything(model)

    def test_dbrx_joins_its_experts_rows(self):
        experts = {"hidden_size": 16, "ffn_hidden_size": 24, "moe_num_experts": 4}
        attention = {"rope_theta": 1e4, "clip_qkv": 8.0}
        sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
        model = build("DbrxForCausalLM", **sizes, attn_config=attention, ffn_config=experts)
        with pytest.warns(UserWarning, match=r"unknown: '[\w.*]+\.w2' of shape \(96, 16\)\. "):
            keys = keys_by_name(model)
        assert keys["transformer.blocks.0.ffn.experts.mlp.w1"] == {**MUON, "split_sizes": (24,) * 4}

    def test_an_override_of_experts_that_0_4_needed_gives_the_groups_that_it_gave(self):
        model = build("Qwen2MoeForCausalLM", **SMALL, **MIXTURES["Qwen2MoeForCausalLM"])
        overrides = {"*expert*_proj*": {"flatten": False}}  # It matches the shared expert's layers too.
        attention, experts, *_ = muon_groups(model, overrides=overrides)
        assert (len(attention["params"]), len(experts["params"])) == (8, 10)

    def test_an_adapter_of_all_experts_goes_to_adamw(self):
        peft = load("peft")
        model = build("MixtralForCausalLM", **SMALL, **MIXTURES["MixtralForCausalLM"])
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks)
        keys = keys_by_name(peft.get_peft_model(model, config))
        assert [keys[name] for name in keys if "experts" in name] == [ADAMW] * 8
        assert [keys[name] for name in keys if "experts" not in name] == [MUON] * 4

    @pytest.mark.parametrize(
        "architecture", ["MixtralForCausalLM", "Qwen2MoeForCausalLM", "PhimoeForCausalLM"]
    )
    def test_a_backbone_and_a_stage_of_one_block_route_as_the_whole_model(self, architecture):
        model = build(architecture, **SMALL, **MIXTURES[architecture])
        whole, stage = keys_by_name(model), copy.deepcopy(model)
        stage.model.layers[0] = stage.model.embed_tokens = stage.lm_head = None
        for part in (stage, nn.ModuleDict({"model": model.model})):
            assert keys_by_name(part).items() <= whole.items()

    @pytest.mark.parametrize(
        ("architecture", "config", "heads"),
        [
            ("BertForPreTraining", SMALL, {"cls.seq_relationship"}),
            ("MobileBertForMaskedLM", {**SMALL, "embedding_size": 8}, {"cls.predictions.dense"}),
            ("SegformerForSemanticSegmentation", {}, {"decode_head.classifier"}),
            ("ViTForMaskedImageModeling", SMALL, {"decoder.0"}),
            ("DistilBertForSequenceClassification", {"n_layers": 1}, {"classifier"}),
            ("Wav2Vec2ForXVector", {"num_hidden_layers": 1}, {"classifier"}),
            ("CLIPVisionModel", SMALL, set()),
        ],
    )
    def test_heads_that_are_not_tied(self, architecture, config, heads):
        with torch.device("meta"):
            model = build(architecture, **config)
        warnings.filterwarnings("ignore", "muon_groups gives these large")  # Such as learned positions.
        layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
        found = {name.removesuffix(".weight") for name in adamw_matrices(model) if "dwconv" not in name}
        assert found & layers == heads

    def test_bert_with_a_classifier(self):
        model = build("BertForSequenceClassification", **SMALL)
        assert model.get_output_embeddings() is None
        tables = {f"bert.embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type")}
        assert adamw_matrices(model) == {"classifier.weight", *tables}

    def test_resnet(self):
        model = build("ResNetForImageClassification", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        assert adamw_matrices(model) == {"classifier.1.weight"}
        assert all(keys == CONVOLUTION for keys in keys_by_name(model).values() if keys["use_muon"])
        assert_a_step_moves_everything(model)

    @pytest.mark.parametrize(
        ("architecture", "targets", "saved", "outer_matrices"),
        [
            ("LlamaForCausalLM", ["embed_tokens", "lm_head"], None, 4),
            ("LlamaForCausalLM", [], ["embed_tokens", "lm_head"], 2),
            ("LlamaForSequenceClassification", ["score"], None, 2),
            ("LlamaForSequenceClassification", [], ["score"], 1),
            ("LlamaForSequenceClassification", [], None, 0),
        ],
    )
    @pytest.mark.filterwarnings("ignore:::peft")
    def test_lora_goes_to_muon_except_on_embeddings_and_heads(
        self, architecture, targets, saved, outer_matrices
    ):
        peft = load("peft")
        config = peft.LoraConfig(r=2, target_modules=["down_proj", *targets], modules_to_save=saved)
        keys = keys_by_name(peft.get_peft_model(build(architecture, **SMALL), config))
        assert [keys[name] for name in keys if "down_proj" in name] == [MUON] * 4
        assert [keys[name] for name in keys if "down_proj" not in name] == [ADAMW] * outer_matrices


WRAPPERS = """
import sys
import pytest, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch_ext_optim import muon_groups

class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(9, 4), nn.Linear(4, 9), nn.Conv1d(4, 4, 3), nn.Linear(4, 4))

    def get_output_embeddings(self):
        return self[1]

def layout(model):
    groups = muon_groups(model)
    assert {id(param) for group in groups for param in group["params"]} == set(map(id, model.parameters()))
    return [(group["use_muon"], [param.shape for param in group["params"]]) for group in groups]

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
sharded = Model()
for module in (*sharded, sharded):
    fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
replicated = nn.parallel.DistributedDataParallel(Model())
for wrapped in (sharded, replicated, torch.compile(replicated, backend="eager")):
    assert layout(wrapped) == layout(Model())
for use_orig_params in (False, True):
    flat = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="is held by FSDP1"):
        muon_groups(flat)
torch.distributed.destroy_process_group()
print("passed")
"""


@pytest.mark.slow
def test_ddp_fsdp2_and_compile_change_nothing_and_fsdp1_is_refused(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    assert "passed" in run_python("-c", WRAPPERS, tmp_path / "store", GLOO_SOCKET_IFNAME=loopback)


@pytest.mark.parametrize("mark", ["ds_id", "_hp_mapping"])
def test_parameters_that_deepspeed_has_marked_are_refused(mark):
    model = around()
    setattr(model.head.weight, mark, None)
    with pytest.raises(ValueError, match=r"head\.weight: it is held by DeepSpeed's ZeRO"):
        muon_groups(model)
