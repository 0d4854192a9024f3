"""Speech in a prompt. The model speaks whatever `<d>` wraps in every pass that is given it."""

import re

_SPEECH = r"<d>.*?(?:</d>|\Z)"
_CLOSERS = "\"'\u201d\u2019)"
# A sentence ends at its stop or its line's end. One that ends in speech has its stop inside the tags.
_ENDS = re.compile(
    rf"{_SPEECH}[{_CLOSERS}]*"
    rf"|(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)[.!?]+[{_CLOSERS}]*(?=\s|\Z)"
    r"|[\u3002\uff01\uff1f]+|\n|\Z",
    re.DOTALL,
)
_RUNS_ON = re.compile(r" *(?:[,;:.!?\u3002\uff0c]|(?P<letter>\w))")


def without_speech(prompt: str) -> str:
    """Less each sentence that holds speech. If that is all of them, they still say what the scene is."""
    if "<d>" not in prompt:
        return prompt
    silent, start = [], 0
    for end in _ENDS.finditer(prompt):
        if not (end[0].startswith("<d>") and _runs_on(prompt, end.end())):
            if "<d>" not in (sentence := prompt[start : end.end()]):
                silent.append(sentence)
            start = end.end()
    scene = "".join(silent).strip() or re.sub(rf"(?s)[\s:,]*{_SPEECH}", "", prompt).strip()
    return scene or " "


def _runs_on(prompt: str, after_speech: int) -> bool:
    following = _RUNS_ON.match(prompt, after_speech)
    return bool(following and (following["letter"] or "a").islower())
