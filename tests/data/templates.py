"""Small chat templates, each with the habits of some real ones, and the messages to try them on."""

_CALLS = (
    "{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_PROMPT = "{{ '<assistant>' if add_generation_prompt }}"
_LAST_QUESTION = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
)
_THINK = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"


def template(turn, before="", after=_PROMPT):
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after


PLAIN = template("<{{ m.role }}>{{ m.content }}<end>")
FULL = template(
    "<{{ m.role }}>" + _THINK + "{{ m.content }}" + _CALLS + "<end>",
    before="{{ tools | tojson if tools }}",
)
BACKWARDS = template("<{{ m.role }}>" + _CALLS + "{{ m.content }}" + _THINK + "<end>")
# As Qwen3: reasoning, in a field or in the content, is kept only since the last question.
FORGETS = template(
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].removeprefix('<think>') %}"
    "<{{ m.role }}>{{ '<think>' + thought + '</think>' if thought and loop.index > last.user }}"
    "{{ m.content.rpartition('</think>')[2] }}" + _CALLS + "<end>",
    before=_LAST_QUESTION,
)
# As GLM: nothing but the next role's tag ends a turn.
OPEN_ENDED = template("<{{ m.role }}>{{ m.content }}" + _CALLS)
# As gpt-oss: `thinking`, and an ending of its own for a call and for the last reply.
CHANNELS = template(
    "<start>{{ m.role }}"
    "{{ '<analysis>' + m.thinking + '<end><start>assistant' if m.thinking and loop.last }}"
    "{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}"
    "{{ m.tool_calls[0].function.arguments | tojson }}<call>"
    "{% else %}<say>{{ m.content }}"
    "{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}{% endif %}",
    after="{{ '<start>assistant' if add_generation_prompt }}",
)
# As Mistral: no generation prompt, and the tools move to the last question.
INSTRUCTIONS = template(
    "{% if m.role == 'user' %}{{ '[TOOLS]' if tools and loop.index == last.user }}"
    "[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}" + _CALLS + "{{ m.content }}</s>{% endif %}",
    before=_LAST_QUESTION,
    after="",
)
# As DeepSeek: arguments are text, and the prompt opens a block that no rendered reply has.
CONCATENATES = template(
    "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name + c.function.arguments }}{% endfor %}<end>",
    after="{{ '<assistant><think>' if add_generation_prompt }}",
)
# As Gemma 4: a call's result is rendered inside the reply, before its content.
INLINE_RESULTS = template(
    "{% if m.role != 'tool' %}<{{ m.role }}>"
    + _CALLS
    + "{% if m.tool_calls and loop.last %}{{ m.content }}<result>"
    "{% else %}{{ '<result>' + loop.nextitem.content if m.tool_calls }}"
    "{{ m.content }}<end>{% endif %}{% endif %}"
)
TAGGED = template(
    "<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}"
)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, content=None, **fields):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
    return reply(content, tool_calls=calls, **fields)


def result(content):
    return {"role": "tool", "tool_call_id": "1", "content": content}
