from pathlib import Path

import pytest

from toolcell.formats import (
    Delta,
    StreamParser,
    detect_format_from_path,
    stop_markers,
    strip_markup,
    text_after_tool_calls,
)

CALL = '<tool_call>{"name": "note", "arguments": {"text": "</tool_call>"}}</tool_call>'


def test_strip_markup_keeps_the_text_on_both_sides_of_a_call():
    assert (
        strip_markup(f"<think>Hm.</think>Before.\n{CALL}\nAfter.<|im_end|>Invented.") == "Before.\n\nAfter."
    )


def test_the_text_after_calls_is_what_follows_the_last_one():
    assert text_after_tool_calls(f"First {CALL} then {CALL}\nDone.<|im_end|>") == "Done."
    assert text_after_tool_calls(f"First {CALL}") == ""
    assert text_after_tool_calls("No call.") == "No call."


def test_a_stream_gives_out_text_and_reasoning_as_they_come():
    parser = StreamParser(format="standard", starts_in_reasoning=True)
    assert parser.feed("Low water") == Delta("", "Low water")
    assert parser.feed("</think>\nAt noon <to") == Delta("At noon", "")
    assert parser.feed("day>") == Delta(" <today>", "")
    with pytest.raises(ValueError, match="close"):
        _ = parser.result
    parser.feed("<|im_end|>")
    assert parser.ended


@pytest.mark.parametrize(
    ("path", "format"),
    [
        ("Qwen2.5-Coder-7B-Instruct-Q4_K_M.gguf", "standard"),
        ("Qwen3-8B.gguf", "standard"),
        ("qwen3:4b", "standard"),
        ("QwQ-32B", "standard"),
        ("Qwen3-Coder-30B-A3B.gguf", "qwen"),
        ("Qwen3.5-4B-Q8_0.gguf", "qwen"),
        ("DeepSeek-R1-Distill-Qwen-7B.gguf", "deepseek"),
        ("DeepSeek-R1-Distill-Llama-8B.gguf", "deepseek"),
        ("NousResearch/Hermes-3-Llama-3.1-8B", "standard"),
        ("Meta-Llama-3.1-8B-Instruct.gguf", "llama"),
        ("dolphin-2.9-llama3-8b.gguf", "llama"),
        ("Phi-3.5-mini-instruct.gguf", "phi"),
        ("phi4-mini", "phi"),
        ("gemma-3-4b-it.gguf", "gemma3"),
        ("gemma3n:e4b", "gemma3"),
        ("gemma-4-31B-it.gguf", "gemma"),
        ("functiongemma-270m-it.gguf", "gemma"),
        ("Devstral-Small-2507.gguf", "mistral"),
        ("Mixtral-8x7B", "mistral"),
        ("gpt-oss-20b.gguf", "gpt"),
        (r"C:\models\llama\GLM-4.6.gguf", "glm"),
        (Path("models/Ministral-3/model.safetensors"), "mistral"),
        ("users/phil/llama.cpp/.ollama/dolphin.gguf", None),
    ],
)
def test_a_file_name_gives_the_format(path, format):
    assert detect_format_from_path(path) == format


def test_stop_markers_join_the_models_own_to_the_formats():
    assert stop_markers("gemma3", ["<eos>", "<end_of_turn>", ""]) == [
        "<eos>",
        "<end_of_turn>",
        "<start_of_turn>",
    ]
    assert stop_markers("qwen", "<eos>")[:2] == ["<eos>", "<|im_end|>"]
    assert {"<|observation|>", "<|user|>"} <= set(stop_markers("glm"))


def test_the_end_of_a_message_stops_phi_but_not_gpt_oss():
    assert "<|end|>" in stop_markers("phi")
    assert stop_markers("gpt", ["<|end|>"]) == ["<|call|>", "<|return|>"]
