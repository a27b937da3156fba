"""Converters for Qwen 2, 2.5 and 3, with Qwen 3's MoE models, embedders and rerankers."""

from functools import cached_property

import numpy as np
from gguf import PoolingType

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor

_ANSWERS = ["yes", "no"]
_QUESTION = (  # what Qwen 3's rerankers were trained on
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen2(Family):
    """The converter for Qwen 2 and 2.5."""

    architecture = "qwen2"
    model_types = {"qwen2": {"num_key_value_heads": 32}}
    fixed = {**Family.fixed, "use_sliding_window": [False]}


class Qwen3(Qwen2):
    """The converter for Qwen 3.

    A reranker is a language model that answers yes or no, and only its name or its README says that it is one.
    """

    architecture = "qwen3"
    model_types = {"qwen3": {"num_key_value_heads": 32, "head_dim": 128}}

    @cached_property
    def pooling(self) -> PoolingType | None:
        readme = self.folder.path / "README.md"
        has_heading = readme.is_file() and b"# qwen3-reranker" in readme.read_bytes().lower()
        is_named = "qwen3-reranker" in f"{self.folder.name} {self.config.get('_name_or_path')}".lower()
        return PoolingType.RANK if has_heading or is_named else super().pooling

    def settings(self) -> Keys:
        return super().settings() | {"classifier.output_labels": _ANSWERS if self.pooling == PoolingType.RANK else None}

    def tokenizer(self) -> Keys:
        templates = {"chat_templates": ["rerank"], "chat_template.rerank": _QUESTION}
        return super().tokenizer() | (templates if self.pooling == PoolingType.RANK else {})

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        super().finish(tensors)
        if self.pooling == PoolingType.RANK:
            head = tensors.pop("output.weight", tensors["token_embd.weight"])
            tensors["cls.output.weight"] = head.take(np.array([self.vocabulary.ids[answer] for answer in _ANSWERS]))


class Qwen3Moe(Qwen2):
    """The converter for Qwen 3's mixture-of-experts models."""

    architecture = "qwen3moe"
    model_types = {"qwen3_moe": {"num_key_value_heads": 4, "norm_topk_prob": False}}
    fixed = {**Qwen2.fixed, "norm_topk_prob": [True], "decoder_sparse_step": [1], "mlp_only_layers": [[]]}

    def settings(self) -> Keys:
        intermediate_size = self.config.integer("moe_intermediate_size")
        return super().settings() | self.experts() | {"expert_feed_forward_length": intermediate_size}
