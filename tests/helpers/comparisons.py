"""Modules, optimizers and estimators of real libraries, each with a way to train it, for comparing with a twin.

A subject is made by `make(name)` in the same way each time. `train(subject)` gives numbers that depend on all of its
state.
"""

import contextlib
import dataclasses
import functools
import inspect
import warnings

import numpy as np
import torch
from frameworks import DEVICE
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune


@dataclasses.dataclass
class Subject:
    model: object
    inputs: tuple = ()
    optimizer: object = None
    schedule: object = None


def numbers(*shape, device=DEVICE):
    return torch.arange(float(np.prod(shape)), device=device).reshape(shape).sin()


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 4)).to(DEVICE)


def subject(model, *inputs, optimizer=torch.optim.AdamW):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Subject(model, inputs or (numbers(4, 4),), optimizer(parameters, lr=0.01) if parameters else None)


# All of torch.nn. An argument that is not listed is 4, and the input is the first of several that a module accepts.

ARGUMENTS = {"kernel_size": 2, "output_size": 2, "padding": 1, "value": 0.5, "threshold": 0.1, "cutoffs": [2]}
ARGUMENTS |= {"num_groups": 2, "num_heads": 2, "nhead": 2, "groups": 2, "norm_type": 2, "size": 2, "dim": 1}
ARGUMENTS |= {"upscale_factor": 2, "downscale_factor": 2, "unflattened_size": (2, 2)}
SMALL_TRANSFORMER = {"d_model": 4, "nhead": 2, "dim_feedforward": 8}
OPTIONS = {
    "Transformer": SMALL_TRANSFORMER | {"num_encoder_layers": 1, "num_decoder_layers": 1},
    "TransformerEncoderLayer": SMALL_TRANSFORMER,
    "TransformerDecoderLayer": SMALL_TRANSFORMER,
    "AdaptiveLogSoftmaxWithLoss": {"div_value": 2},
    **{f"FractionalMaxPool{n}d": {"output_size": 2} for n in (2, 3)},
    **{f"Upsampl{name}": {"scale_factor": 2} for name in ("e", "ingNearest2d", "ingBilinear2d")},
    **{f"InstanceNorm{n}d": {"affine": True, "track_running_stats": True} for n in (1, 2, 3)},
}
# Containers and bases, and those that need another module's output.
NOT_SIMPLE = {"Module", "Container", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict", "DataParallel"}
NOT_SIMPLE |= {"RNNBase", "RNNCellBase", "TransformerEncoder", "TransformerDecoder", "CTCLoss", "Fold", "NLLLoss2d"}
NOT_SIMPLE |= {"MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d", "LinearCrossEntropyLoss"}


def possible_inputs():
    labels, flat = torch.arange(4, device=DEVICE), numbers(4, 4).abs()
    yield from ((numbers(*[4] * ndim),) for ndim in (2, 3, 4, 5))
    yield from ((labels[None],), (flat, flat), (flat, labels), (flat, flat, flat), (flat, flat, labels.sign()))
    yield flat, labels.repeat(4, 1)


def from_torch_nn(name):
    kind, arguments = getattr(nn, name), {}
    recurrent = {"input_size": 4, "hidden_size": 4} if issubclass(kind, nn.RNNBase) else {}
    for key, parameter in inspect.signature(kind).parameters.items():
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            arguments[key] = ARGUMENTS.get(key, 4)
    build = functools.partial(kind, **arguments | recurrent | OPTIONS.get(name, {}))
    for inputs in possible_inputs():
        with contextlib.suppress(Exception):
            build()(*(each.cpu() for each in inputs))  # On the CPU, where a wrong input is only an exception.
            return subject(build().to(DEVICE), *inputs)
    raise AssertionError(f"no input suits {name}")


def with_optimizer(name):
    if name == "SparseAdam":
        model = nn.Embedding(4, 4, sparse=True).to(DEVICE)
        return subject(model, torch.arange(4, device=DEVICE), optimizer=torch.optim.SparseAdam)
    model = nn.Linear(4, 4, bias=False).to(DEVICE) if name == "Muon" else mlp()
    options = {"LBFGS": {"max_iter": 2}, "SGD": {"momentum": 0.9}}.get(name, {})
    return subject(model, optimizer=functools.partial(getattr(torch.optim, name), **options))


def with_schedule(name):
    made, schedules = with_optimizer("SGD"), torch.optim.lr_scheduler
    kind = getattr(schedules, name)
    known = {"lr_lambda": lambda step: 0.9**step, "step_size": 2, "milestones": [3], "gamma": 0.5, "T_max": 9, "T_0": 3}
    known |= {"base_lr": 0.01, "max_lr": 0.1, "total_steps": 99, "optimizer": made.optimizer}
    wanted = inspect.signature(kind).parameters
    if "schedulers" in wanted:
        known["schedulers"] = [schedules.ConstantLR(made.optimizer), schedules.ExponentialLR(made.optimizer, 0.5)]
    made.schedule = kind(**{key: value for key, value in known.items() if key in wanted})
    return made


# Modules whose structure has been changed.


def changed(change, *arguments, **options):
    def make():
        model = mlp()
        change(model[0], *arguments, **options)
        return subject(model)

    return make


def convolution():
    layers = (nn.Conv2d(4, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4))
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    return model


def for_quantized_training():
    return subject(quantization.prepare_qat(convolution()).to(DEVICE), numbers(4, 4, 4, 4))


def quantized():
    model, inputs = quantization.prepare_qat(convolution()), numbers(4, 4, 4, 4, device="cpu")
    model(inputs)
    return subject(quantization.convert(model.eval()), inputs)


def dynamically_quantized(layer):
    return subject(quantization.quantize_dynamic(nn.Sequential(layer)), numbers(4, 4, 4, device="cpu"))


class BuiltAnew(nn.Linear):
    """It pickles as some libraries' modules do."""

    def __reduce__(self):
        return built_anew, (self.in_features, self.out_features, self.state_dict())


def built_anew(in_features, out_features, weights):
    module = BuiltAnew(in_features, out_features).to(DEVICE)
    module.load_state_dict(weights)
    return module


ALTERED = {
    "pruned": changed(prune.l1_unstructured, "weight", 0.5),
    "pruned_twice": changed(lambda layer: [prune.ln_structured(layer, "weight", 1, 2, dim) for dim in (0, 1)]),
    "old_weight_norm": changed(nn.utils.weight_norm),
    "old_spectral_norm": changed(nn.utils.spectral_norm),
    "weight_norm": changed(parametrizations.weight_norm),
    "spectral_norm": changed(parametrizations.spectral_norm),
    "orthogonal": changed(parametrizations.orthogonal),
    "for_quantized_training": for_quantized_training,
    "quantized": quantized,
    "quantized_linear": lambda: dynamically_quantized(nn.Linear(4, 4)),
    "quantized_lstm": lambda: dynamically_quantized(nn.LSTM(4, 4)),
    "built_anew": lambda: subject(BuiltAnew(4, 4).to(DEVICE)),
    "traced": lambda: subject(torch.fx.symbolic_trace(mlp())),
    "averaged": lambda: subject(torch.optim.swa_utils.AveragedModel(mlp())),
}

ARCHITECTURES = "gpt2 llama mistral mixtral qwen2 gemma2 phi gpt_neox opt bloom falcon mamba bert roberta t5 bart"
TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
TINY_IF_KNOWN = {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32}
TINY_IF_KNOWN |= {"ffn_dim": 16, "word_embed_proj_dim": 16, "d_ff": 16, "d_kv": 8, "num_decoder_layers": 1}
TINY_IF_KNOWN |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "encoder_ffn_dim": 16}


def from_transformers(name):
    import transformers

    known = transformers.AutoConfig.for_model(name).to_dict()
    options = TINY | {key: value for key, value in TINY_IF_KNOWN.items() if key in known}
    config = transformers.AutoConfig.for_model(
        name, bos_token_id=1, eos_token_id=2, decoder_start_token_id=0, **options
    )
    heads = {"bert": "MaskedLM", "roberta": "MaskedLM", "t5": "Seq2SeqLM", "bart": "Seq2SeqLM"}
    model = getattr(transformers, f"AutoModelFor{heads.get(name, 'CausalLM')}").from_config(config)
    return subject(model.to(DEVICE), torch.arange(3, 11, device=DEVICE)[None])


ESTIMATORS = {
    "linear_model.SGDClassifier": {},
    "linear_model.LogisticRegression": {"warm_start": True, "max_iter": 2},
    "neural_network.MLPClassifier": {"hidden_layer_sizes": (40,)},
    "naive_bayes.GaussianNB": {},
    "cluster.MiniBatchKMeans": {"n_clusters": 3},
    "cluster.Birch": {},
    "decomposition.IncrementalPCA": {"n_components": 2},
    "preprocessing.StandardScaler": {},
    "ensemble.RandomForestClassifier": {"warm_start": True, "n_estimators": 2},
    "ensemble.GradientBoostingClassifier": {"warm_start": True, "n_estimators": 2},
    "ensemble.HistGradientBoostingClassifier": {"warm_start": True, "max_iter": 2},
    "mixture.GaussianMixture": {"warm_start": True, "max_iter": 1, "n_components": 2},
    "neighbors.KNeighborsClassifier": {"algorithm": "kd_tree"},
    "svm.SVC": {},
}


def from_sklearn(name):
    module, _, kind = name.partition(".")
    return Subject(getattr(__import__(f"sklearn.{module}", fromlist=[kind]), kind)(**ESTIMATORS[name]))


def subclasses_in(module, base):
    found = ((name, kind) for name, kind in vars(module).items() if isinstance(kind, type) and name[0] != "_")
    return [name for name, kind in found if issubclass(kind, base) and kind is not base]


FAMILIES = {
    "nn": (from_torch_nn, sorted(set(subclasses_in(nn, nn.Module)) - NOT_SIMPLE)),
    "optim": (with_optimizer, subclasses_in(torch.optim, torch.optim.Optimizer)),
    "schedule": (with_schedule, subclasses_in(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)),
    "altered": (lambda name: ALTERED[name](), list(ALTERED)),
    "transformers": (from_transformers, ARCHITECTURES.split()),
    "sklearn": (from_sklearn, list(ESTIMATORS)),
}


@contextlib.contextmanager
def seeded(seed):
    with warnings.catch_warnings(action="ignore"):
        torch.backends.cudnn.deterministic = True
        torch.manual_seed(seed)
        np.random.seed(seed)
        yield


def make(name):
    family, _, member = name.partition(":")
    with seeded(0):
        return FAMILIES[family][0](member)


def fit(estimator, seed):
    import sklearn.base

    rows = np.random.default_rng(seed).random((60, 5))
    labels = (rows[:, 0] * 3).astype(int)
    before = [] if not hasattr(estimator, "n_features_in_") else outputs_of(estimator, rows)
    if hasattr(estimator, "partial_fit"):
        estimator.partial_fit(rows, labels, **{"classes": [0, 1, 2]} if sklearn.base.is_classifier(estimator) else {})
    else:
        growing = "n_estimators" if hasattr(estimator, "n_estimators") else "max_iter"
        if getattr(estimator, "warm_start", False):
            estimator.set_params(**{growing: getattr(estimator, growing) + 1})
        estimator.fit(rows, labels)
    return before + outputs_of(estimator, rows)


def outputs_of(estimator, rows):
    method = next(name for name in ("predict_proba", "decision_function", "transform") if hasattr(estimator, name))
    return getattr(estimator, method)(rows[:4]).ravel().tolist()


def train(subject, seed):
    """Take two steps, and return the losses and the sum of each tensor of the model."""
    model, optimizer, losses = subject.model, subject.optimizer, []

    def evaluate():
        model.zero_grad()
        is_language_model = hasattr(model, "config")
        output = model(*subject.inputs, **{"labels": subject.inputs[0]} if is_language_model else {})
        loss = (output if isinstance(output, torch.Tensor) else output[0]).float().sub(0.5).square().mean()
        if optimizer:
            loss.backward()
        losses.append(loss.item())
        return loss

    with seeded(seed):
        if not isinstance(model, nn.Module):
            return fit(model, seed)
        for _ in range(2):
            optimizer.step(evaluate) if optimizer else evaluate()
            if subject.schedule:
                subject.schedule.step(*[1.0] * isinstance(subject.schedule, torch.optim.lr_scheduler.ReduceLROnPlateau))
        return losses + [tensor.double().sum().item() for tensor in (*model.parameters(), *model.buffers())]
