from . import initializer, metrics, nn, optimizer, fleet
from .graph.builder import L2Decay, ParamAttr, Variable, argmax, cast, clip, concat, constant, create_parameter, data, equal, exp, flatten, gradients, log, log1p, matmul, max, maximum, mean, min, minimum, reshape, split, sqrt, square, squeeze, stack, stop_gradient, sum, transpose, unsqueeze, where
from .graph.errors import DataError, NonFiniteError, ProgramError, SlotgraphError, StorageError
from .graph.program import Program, default_main_program, default_startup_program, program_guard
from .executor.executor import Executor
from .executor.scope import Scope, global_scope, scope_guard
from .executor.checkpoint.state import load, save
from .executor.inference.artifact import load_inference_model, save_inference_model
from .executor.feed.columns import Ragged
from .executor.feed.dataset import QueueDataset
from .executor.feed.in_memory import InMemoryDataset
from .executor.feed.loader import DataLoader, EOFException, batch
from .executor.feed.data_generator import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from .executor.feed.features.fit import fit_features
from .executor.feed.features.infer import infer_features

__all__ = ['DataError', 'DataLoader', 'EOFException', 'Executor', 'InMemoryDataset', 'L2Decay', 'MultiSlotDataGenerator', 'MultiSlotStringDataGenerator', 'NonFiniteError', 'ParamAttr', 'Program', 'ProgramError', 'QueueDataset', 'Ragged', 'Scope', 'SlotgraphError', 'StorageError', 'Variable', 'argmax', 'batch', 'cast', 'clip', 'concat', 'constant', 'create_parameter', 'data', 'default_main_program', 'default_startup_program', 'equal', 'exp', 'fit_features', 'flatten', 'fleet', 'global_scope', 'gradients', 'infer_features', 'initializer', 'load', 'load_inference_model', 'log', 'log1p', 'matmul', 'max', 'maximum', 'mean', 'metrics', 'min', 'minimum', 'nn', 'optimizer', 'program_guard', 'reshape', 'save', 'save_inference_model', 'scope_guard', 'split', 'sqrt', 'square', 'squeeze', 'stack', 'stop_gradient', 'sum', 'transpose', 'unsqueeze', 'where']
