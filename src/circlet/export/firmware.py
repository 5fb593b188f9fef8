"""An exported step: its Programs, its arena, and the text that fills the C templates."""

import zlib
from functools import cached_property

import numpy as np

from circlet.export.additions import anomaly_score, listening
from circlet.export.buffers import InputBuffers
from circlet.export.c_text import float_literal, plain, string_literal
from circlet.export.card_macros import card_macros
from circlet.export.features import Features, Side
from circlet.export.flash import MAX_BYTES, Tables, WeightsBlock
from circlet.export.signature import Argument, Signature
from circlet.export.slots import PAGE_BYTES, Slots
from circlet.export.sources import c_sources, kernel_files
from circlet.export.state_tables import StateTables
from circlet.formats.checkpoints import device
from circlet.ir import WORD_BYTES, Array
from circlet.kernels import InstructionSet, Target, constants
from circlet.kernels.library import ffi
from circlet.support.errors import UnsupportedError
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.plan import board_prediction, plan_step, planner_for
from circlet.training.step.spec import StepSpec

CALL_BYTES = 4 * (5 + constants.CIRCLET_MAX_OPERANDS)
"""Of a table's row, with 32-bit pointers."""
STRETCH_BYTES = 24
TENSOR_BYTES = 72
"""Of a weight's row without its loops, the record of its codes, and the pointer to its name."""


def _enabling_features(isa: InstructionSet) -> tuple[str, str]:
    """The lines before and after the kernels, so that no compiler flag is needed."""
    if not isa.x86_features:
        return "", ""
    target = f'target("{",".join(isa.x86_features.split())}")'
    before = (
        "#include <immintrin.h>\n#ifdef __clang__\n"
        f"#pragma clang attribute push(__attribute__(({target})), apply_to = function)\n"
        f"#else\n#pragma GCC {target}\n#endif\n"
    )
    return before, "#ifdef __clang__\n#pragma clang attribute pop\n#endif\n"


class Firmware:
    def __init__(
        self, spec: StepSpec, target: Target, name: str, page_bytes: int = PAGE_BYTES
    ) -> None:
        self.spec, self.name, self.prefix = spec, name, name.upper()
        planner = planner_for(spec, target)
        self.plan = plan_step(spec, planner)
        if self.plan.arena_bytes > MAX_BYTES:
            raise UnsupportedError(
                f"an export's arena holds up to 1 GiB, not {self.plan.arena_bytes:,} B"
            )
        tasks = spec.planned_tasks()
        if tasks.ignores and len(tasks.terms) > 1:
            raise UnsupportedError(
                "an export can ignore labels only in a model with one output: it sees a sample at "
                "a time, and cannot know how many labels of each output the batch will keep"
            )
        if (
            tasks.ignores
            and tasks.terms[0].loss == "cross_entropy"
            and not tasks.terms[0].takes_indices
        ):
            raise UnsupportedError("an export can ignore class indices, but not probabilities")
        predicting = board_prediction(spec, planner, tasks)
        self.train, self.predict = (planner.program(task, 1) for task in (tasks.train, predicting))
        self.target, self.layout = target, spec.layout
        ends = spec.model.inputs, spec.interface.real_outputs, spec.predicted.model.outputs
        self.signature = Signature(*ends, tasks, predicting.graph.outputs)
        self.buffers = InputBuffers(self.signature, self.train, self.predict)
        inputs = len(self.signature.inputs)
        sides = Side(tasks.train, self.train, inputs), Side(predicting, self.predict, inputs)
        self.features = Features(*sides, self.signature.copies)
        self.block = WeightsBlock([self.train, self.predict])
        self.state_tables = StateTables(spec, self.block)
        self._features_tag = self.block.reserve(WORD_BYTES)
        self.slots = Slots(spec.checkpoint_spec, self.block, page_bytes)

        self.state_start = self.target.control_bytes
        self.tables = tables = Tables(self.block, self.state_start, planner.state_bytes)
        train, until_loss = self.train, self.train.calls_until_loss
        tables.add(
            "prepare_calls", "Work on the weights alone.", self.predict, self.predict.prepare
        )
        tables.add("predict_calls", "The model's outputs.", self.predict, self.predict.body)
        tables.add("forward_calls", "A sample's loss.", train, train.body[:until_loss])
        if spec.settings.fused_update:
            rest = [*train.body[until_loss:], *train.update]
            tables.add("backward_calls", "Its gradients, each applied at once.", train, rest)
        else:
            tables.add("backward_calls", "Its gradients, added up.", train, train.body[until_loss:])
            tables.add("update_calls", "The optimizer.", train, train.update)
        kernels = {call.kernel.kernel for call in tables.calls}
        self.kernel_files = kernel_files(kernels)
        self.listening, self.anomaly_score = listening(self), anomaly_score(self)
        self.additions = [each for each in (self.listening, self.anomaly_score) if each]
        added_files = [file for each in self.additions for file in each.files]
        self.sources = c_sources([*self.kernel_files, *added_files], self.target.isa)

    @property
    def table_bytes(self) -> int:
        params = sum(map(ffi.sizeof, self.tables.struct_names))
        strides = 4 * constants.CIRCLET_MAX_OPERANDS * self.tables.stride_rows
        rows = len(self.tables.calls) + self.tables.count  # each table has a row that ends it
        rank = max(len(tensor.shape) for tensor in self.layout.tensors)
        names = sum(len(tensor.name.encode()) for tensor in self.layout.tensors)
        tensors = len(self.layout.tensors) * (TENSOR_BYTES + 8 * rank)
        routes = STRETCH_BYTES * self.features.stretch_count
        others = tensors + names + routes + self.slots.table_bytes
        others += sum(each.table_bytes for each in self.additions)
        return int(params + strides + CALL_BYTES * rows + others)

    @property
    def checkpoint_bytes(self) -> int:
        return self.slots.slot_bytes

    @cached_property
    def code_tag(self) -> int:
        """Ties a block of weights to the code that it was laid out for."""
        layout = [tensor.shape for tensor in self.layout.tensors], self.state_tables.fields()
        return zlib.crc32(f"{self.tables.text()}{layout}{self.block.size}".encode())

    def weights(self) -> Array:
        fingerprints = device.fingerprints(self.spec.checkpoint_spec)
        tag = self._features_tag, np.array([self.features.tag()], "<u4")
        reserved = [*self.state_tables.first_floats(), tag, self.slots.digests()]
        return self.block.content(self.code_tag, fingerprints, reserved)

    def _describe(self, argument: Argument) -> str:
        macro = f"{self.prefix}_{argument.name.upper()}"
        kind = f"{argument.c_type}{list(argument.shape)}"
        kind += ", each 0 or 1" if argument.is_flag else ", 0 to 1" * argument.is_probability
        if argument.is_boxes:
            kind += "; class or -1, left, top, right, bottom from 0 to 1, is a crowd"
        if argument.ignored is not None:
            labels = dict.fromkeys(map(str, (argument.ignored, IGNORED)))
            kind += f"; {' or '.join(labels)} leaves a position out"
        lines = [f"/* {plain(argument.tensor.name)}: {kind} */"]
        lines.append(f"#define {macro}_COUNT {argument.count}")
        if (scales := argument.tensor.quantization) and argument.dtype.itemsize == 1:
            lines.append(f"#define {macro}_SCALE {float_literal(scales.scale[0])}")
            lines.append(f"#define {macro}_ZERO_POINT ({scales.zero_point[0]})")
        return "\n".join(lines)

    def _function_fields(self) -> dict[str, object]:
        signature, tables, train, predict = self.signature, self.tables, self.train, self.predict
        is_fused, in_training = self.spec.settings.fused_update, self.features.are_made_in_training
        return {
            **signature.fields(),
            "train_function": "train" if is_fused else "add_sample",
            "train_features_function": "train_features" if is_fused else "add_features",
            "buffer_declarations": self.buffers.declarations(self.name),
            "buffer_functions": self.buffers.definitions(self.name, tables),
            "move_inputs": self.buffers.moving_lines(tables),
            "take_to_predict": signature.taking_lines(
                tables, predict, self.prefix, signature.inputs
            ),
            "take_to_train": signature.taking_lines(tables, train, self.prefix, signature.inputs),
            "take_targets": signature.taking_lines(tables, train, self.prefix, signature.targets),
            "give_outputs": signature.giving_lines(tables, predict),
            "predict_fault": tables.place(predict, predict.fault),
            "has_prepared": int(bool(predict.prepare)),
            "routes": self.features.text(tables),
            "features_bytes": self.features.size,
            "features_tag": self._features_tag,
            "features_calls": "forward_calls" if in_training else "predict_calls",
            "features_fault": "FAULT" if in_training else "PREDICT_FAULT",
            "take_to_features": f"inputs_for_{'training' if in_training else 'predicting'}",
        }

    def fields(self) -> dict[str, object]:
        signature, tables, train = self.signature, self.tables, self.train
        settings, learned = self.spec.settings, [*signature.inputs, *signature.targets]
        ports = {port.kind: port.address for port in train.ports}
        before, after = _enabling_features(self.target.isa)
        return {
            "name": self.name,
            "NAME": self.prefix,
            "arena_bytes": self.plan.arena_bytes,
            "alignment": max(self.target.alignment, 8),
            "weights_bytes": self.block.size,
            **self.slots.fields(),
            "batch_size": settings.batch_size,
            "samples": signature.samples,
            "labels_per_sample": signature.labels_per_sample,
            "group": signature.samples * signature.copies,
            "tensors": len(self.layout.tensors),
            "moments": len(self.spec.checkpoint_spec.moments),
            "is_fused": int(settings.fused_update),
            "averages": int(settings.reduction == "mean"),
            "learning_rate": float_literal(settings.optimizer.lr),
            "clip_norm": float_literal(settings.clip_norm or 0.0),
            "arguments": "\n".join(map(self._describe, [*learned, *signature.outputs])),
            "card": card_macros(self.spec.model.card, signature.inputs, self.prefix),
            **self._function_fields(),
            "isa": self.target.isa.name,
            "lanes": self.target.isa.lanes,
            "registers": self.target.isa.registers,
            "before_kernels": before,
            "after_kernels": after,
            "functions": f"{tables.function_bits:#x}ull",
            "includes": "\n".join(f'#include "kernels/{name}"' for name in self.kernel_files),
            "tables": tables.text(),
            "code_tag": f"{self.code_tag:#010x}u",
            "state": self.state_start,
            "sound": self.state_start - self.target.front_end_bytes,
            "sound_bytes": self.target.front_end_bytes,
            "count": self.layout.count,
            "learned": self.layout.learned_count,
            "seed": f"{settings.seed % 2**32}u",
            **self.state_tables.fields(),
            "tensor_names": "\n".join(
                f"    {string_literal(t.name)}," for t in self.layout.tensors
            ),
            **{name: tables.place(train, ports[name]) for name in ("weights", "losses")},
            **{
                name: tables.place(train, getattr(train, name))
                for name in ("fault", "accumulate", "gradients", "scalars")
            },
        }
