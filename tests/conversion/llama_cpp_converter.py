"""llama.cpp's converter, in a process of its own, since it brings its own `gguf` package.

Its argument is llama.cpp's source folder. Each line of input is a JSON list: a checkpoint, the file to write, and the
name of the pre-tokenizer, which the converter can tell only for published vocabularies. A file whose name begins with
`mmproj` gets the vision tower. Each line of output is the error, as JSON, or null.
"""

import json
import re
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path


def convert(folder, output, pre_tokenizer):
    import conversion
    import gguf
    import torch

    # It expects these as they were published, and transformers 5 renames their layer types while it reads them.
    written = json.loads((folder / "config.json").read_text())
    if written["model_type"] in ("nemotron_h", "granitemoehybrid"):
        conversion.ModelBase.register_hparams_loader(folder.samefile)(lambda _: dict(written))
    settings = conversion.ModelBase.load_hparams(folder, False)
    is_mmproj = output.name.startswith("mmproj")
    kind = conversion.ModelType.MMPROJ if is_mmproj else conversion.ModelType.TEXT
    converter = conversion.get_model_class(conversion.get_model_architecture(settings, kind), is_mmproj)
    conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: pre_tokenizer
    if converter.supports_mtp_export:
        converter.no_mtp = not any(
            re.search(rb'"mtp\.|\.eh_proj', path.read_bytes()) for path in folder.glob("*.safetensors")
        )
    with torch.inference_mode():
        job = converter(folder, gguf.LlamaFileType.ALL_F32, output)
        # It knows Qwen3.8-Flash-Next's sparse layers only by their published name, which transformers 5.27 changes.
        if "indexer_compress_ratio" in job.hparams and "layer_types" in job.hparams:
            job.hparams["layer_types"] = [kind.replace("indexed_", "full_") for kind in job.hparams["layer_types"]]
        job.write()


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    for folder, output, pre_tokenizer in map(json.loads, sys.stdin):
        try:
            with redirect_stdout(sys.stderr):
                convert(Path(folder), Path(output), pre_tokenizer)
            print("null", flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
