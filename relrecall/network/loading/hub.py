"""Reading a model, its adapter and its tokenizer from the hub or from a folder."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file, extract_commit_hash

from relrecall.errors import RelrecallError
from relrecall.network.loading.shadow_copies import MORE_MEMORY, quantised
from relrecall.runs.resources import available_memory, is_out_of_memory

DECODERS_ONLY = "relrecall needs a decoder-only language model, such as openai-community/gpt2."
WEIGHTS_SHARE = 2 / 3  # of the memory. The rest is for activations, and for copies of fused weights
_WEIGHTS_FILES = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    trust_remote_code: bool

    def resolved(self) -> "Checkpoint":
        """Return this checkpoint, pinned to the commit that `revision` means now. A folder has none."""
        if Path(self.name).is_dir():
            if self.revision is not None:
                raise RelrecallError(f"{self.name} is a folder, which has no revisions. Leave revision out.")
            return self
        with self._explaining_errors():
            path = self._file("config.json") or self._file("adapter_config.json")
        return replace(self, revision=extract_commit_hash(path, None) or self.revision)

    def base(self) -> "Checkpoint | None":
        """Return the checkpoint that holds this adapter's base weights, or None if this is no adapter."""
        if not (path := self._file("adapter_config.json")):
            return None
        # As in `from_pretrained`, a folder's own weights come before the base that its adapter names.
        if any((Path(self.name) / name).is_file() for name in _WEIGHTS_FILES):
            return self
        config = json.loads(Path(path).read_bytes())
        if not config.get("base_model_name_or_path"):
            raise RelrecallError(
                f"The adapter {self.name} does not name its base model. Load it with peft, and give load_model that."
            )
        return Checkpoint(
            config["base_model_name_or_path"], config.get("revision"), self.trust_remote_code
        ).resolved()

    def load(self, placement: str | torch.device, dtype: str | None) -> Any:
        """Return the model without any adapter that is stored beside it."""
        # transformers would apply that one, and report its missing weights instead of the model's.
        adapter_search = {"subfolder": "no-adapter"} if Path(self.name).is_dir() else {}
        with self._explaining_errors():
            config = AutoConfig.from_pretrained(self.name, **self._options)
            require_decoder(config, self.name)
            if getattr(config, "quantization_config", None):
                raise quantised(self.name)
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=getattr(torch, dtype) if dtype else self._widest_that_fits(config, placement),
                device_map=placement,
                attn_implementation="eager",
                output_loading_info=True,
                adapter_kwargs=adapter_search,
                **self._options,
            )
        if missing := sorted(report["missing_keys"]):
            raise RelrecallError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random. "
                "Use a complete causal language model checkpoint."
            )
        return model

    def adapt(self, base: Any, vocabulary: int) -> Any:
        """Return a PeftModel of `base` with this adapter, all of whose weights must find their place."""
        try:
            from peft import PeftModel
        except ImportError as error:
            raise RelrecallError(
                f"{self.name} is an adapter, which needs peft. Run: pip install 'peft>=0.22'"
            ) from error
        if vocabulary > len(base.get_input_embeddings().weight) and self.has_tokenizer():
            base.resize_token_embeddings(vocabulary, mean_resizing=False)  # as it was for training
        with self._explaining_errors():
            return PeftModel.from_pretrained(
                base, self.name, revision=self.revision, strict_adapter_check="error"
            )

    def has_tokenizer(self) -> bool:
        return self._file("tokenizer_config.json") is not None

    def tokenizer(self) -> Any:
        advice = (
            f"Found no tokenizer for {self.name!r}. Save one beside the model, or give load_model tokenizer=."
        )
        if "/" not in self.name and self.name.endswith(
            ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        ):
            raise RelrecallError(advice)
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._options)
        except (OSError, ValueError) as error:
            raise RelrecallError(advice) from error
        if not tokenizer("Paris", add_special_tokens=False).input_ids or len(tokenizer) < 16:
            raise RelrecallError(advice)  # a folder without tokenizer files yields an empty one
        return tokenizer

    def _widest_that_fits(self, config: Any, placement: str | torch.device) -> torch.dtype:
        """Float32 is faster. A half-precision checkpoint gives the same numbers if it is left as it is."""
        if config.dtype not in (torch.bfloat16, torch.float16):
            return torch.float32
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=self.trust_remote_code
            )
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        devices = (gpus or [torch.device("cpu")]) if placement == "auto" else [torch.device(placement)]
        fits = 4 * outline.num_parameters() <= WEIGHTS_SHARE * sum(map(available_memory, devices))
        return torch.float32 if fits else config.dtype

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def _file(self, name: str) -> str | None:
        return cached_file(
            self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # those of the hub and of the weight readers share no base class
            if isinstance(error, RelrecallError) or is_out_of_memory(error):
                raise
            raise RelrecallError(f"Cannot load the model {self.name!r}. {self._advice(error)}") from error

    def _advice(self, error: Exception) -> str:
        cause = str(error).partition("\n")[0][:400]
        if isinstance(error.__cause__, GatedRepoError):
            return f"It is gated: accept its licence at huggingface.co/{self.name}, then run `hf auth login`."
        if isinstance(error.__cause__, RevisionNotFoundError):
            return f"It has no revision {self.revision!r}. Give one of its branches, tags or commits."
        if "adapter keys" in cause or "not found in the base model" in cause:
            return (
                "The adapter does not fit its base model. Correct base_model_name_or_path in its "
                f"adapter_config.json, or save it again from the PeftModel. The cause: {cause}"
            )
        if "automatic conversion" in cause:  # transformers keeps the first error to itself
            return (
                "Converting its weights failed, as it does if memory runs out while experts are stacked. "
                f"{MORE_MEMORY} If memory is ample, from_pretrained prints the cause."
            )
        if "trust_remote_code" in str(error):
            return "It runs its own code. If you trust it, pass trust_remote_code=True (--trust-remote-code)."
        revision = f"the revision {self.revision!r}, " if self.revision else ""
        return (
            f"Check the name (such as openai-community/gpt2) or the folder, {revision}and the network; for a "
            f"gated or private model, run `hf auth login`. The cause: {cause}"
        )


def require_decoder(config: Any, name: str) -> None:
    kind = config.model_type
    is_unfit = kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not hasattr(config, "auto_map")
    if config.is_encoder_decoder or kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or is_unfit:
        raise RelrecallError(f"{name} is a {kind} model, an encoder or not a text model. {DECODERS_ONLY}")
