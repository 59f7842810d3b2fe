"""Loading an export as its users would, with nothing of ours: `python reloading.py ORDER RESULT`.

`ORDER` is a file of `torch.save`, with the arguments of `outputs_of`. It imports nothing from shardtrain.
"""

import json
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


def first_output(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """The logits, or the last hidden states."""
    with torch.no_grad():
        output = model.eval()(**inputs, return_dict=True)
    return output["logits" if "logits" in output else "last_hidden_state"]


def load_processor(name: str, image_settings: dict[str, Any], **where: Any) -> Any:
    """With Pillow's image processor, and none for videos, which would need torchvision."""
    import transformers
    from transformers import processing_utils
    from transformers.video_processing_utils import VideoProcessorMixin

    images = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **where, **image_settings)
    videos: Any = VideoProcessorMixin()
    videos.num_frames = videos.fps = None  # SmolVLM's template asks for them, also for an image
    # A processor checks its parts' classes by name, and this one is exported only beside torchvision.
    exported = vars(processing_utils.transformers_module)
    before, exported["VideoProcessorMixin"] = exported.get("VideoProcessorMixin"), VideoProcessorMixin
    try:
        return transformers.AutoProcessor.from_pretrained(
            name, image_processor=images, video_processor=videos, **where
        )
    finally:
        if before is None:
            del exported["VideoProcessorMixin"]


def outputs_of(
    folder: str, inputs: dict[str, Any], kind: str, tokens: int | None, trust_remote_code: bool
) -> dict[str, Any]:
    """`kind` names the transformers class, and `tokens` is the size of a vocabulary that may have grown."""
    import transformers

    settings = {"dtype": torch.float32, "trust_remote_code": trust_remote_code, "use_kernels": False}
    if "messages" in inputs:
        processor = load_processor(folder, {}, trust_remote_code=trust_remote_code)
        inputs = processor.apply_chat_template(
            inputs["messages"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(torch.float32)
    adapter = Path(folder, "adapter_config.json")
    if kind == "SentenceTransformer":
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            folder, device="cpu", trust_remote_code=trust_remote_code, model_kwargs={"dtype": torch.float32}
        )
        with torch.no_grad():
            output = model.eval()(inputs)["sentence_embedding"]
        return {"loader": "sentence-transformers", "output": output, "problems": []}
    if not adapter.exists():
        model, report = getattr(transformers, kind).from_pretrained(
            folder, output_loading_info=True, **settings
        )
        problems = [f"{key} is {how}" for how in ("missing", "unexpected") for key in report[f"{how}_keys"]]
        return {"loader": "transformers", "output": first_output(model, inputs), "problems": problems}

    import peft

    base = json.loads(adapter.read_bytes())
    model = getattr(transformers, kind).from_pretrained(
        base["base_model_name_or_path"], revision=base.get("revision") or "main", **settings
    )
    if tokens and tokens > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(model, folder)
    problems = [str(each.message) for each in said if "missing adapter keys" in str(each.message)]
    return {"loader": "peft", "output": first_output(model, inputs), "problems": problems}


if __name__ == "__main__":
    if find_spec("bitsandbytes"):  # peft would import it, and on some CPUs it then fetches code from the hub
        sys.modules["kernels"] = None  # type: ignore[assignment]
        import_module("bitsandbytes")
        del sys.modules["kernels"]
    torch.save(outputs_of(**torch.load(sys.argv[1], weights_only=True)), sys.argv[2])
