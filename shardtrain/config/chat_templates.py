"""The chat templates that `data.chat_template` can name, for a model that comes without one."""

from typing import NamedTuple


class StandardTemplate(NamedTuple):
    jinja: str
    special_tokens: tuple[str, ...]


def _turns(start: str, before_role: str, after_role: str, end: str) -> str:
    turn = f"'{before_role}' + message.role + '{after_role}' + message.content + '{end}'"
    prompt = f"'{before_role}assistant{after_role}'"
    return (
        f"{start}{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


STANDARD_TEMPLATES = {
    "chatml": StandardTemplate(
        _turns("", "<|im_start|>", r"\n", r"<|im_end|>\n"), ("<|im_start|>", "<|im_end|>")
    ),
    "llama3": StandardTemplate(
        _turns("{{ bos_token }}", "<|start_header_id|>", r"<|end_header_id|>\n\n", "<|eot_id|>"),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
}
