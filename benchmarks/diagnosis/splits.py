"""What `record` samples. `held_out` shares no model, prompt or seed with the splits for tuning."""

from dataclasses import dataclass, replace

from benchmarks.diagnosis.engines import Sampling
from benchmarks.diagnosis.make_rollouts import PROMPTS

CT2, LLAMA = "ctranslate2", "llama-server"


@dataclass(frozen=True)
class Round:
    model: str
    engine: str
    precision: str
    plain: int = 1  # rollouts drawn from the model as it is
    faulty: int = 4  # rollouts with the engine's next settings
    group_size: int = 3
    length: int = 40


@dataclass(frozen=True)
class Split:
    seed: int
    prompts: tuple[str, ...]
    rounds: tuple[Round, ...]
    settings: dict[str, tuple[Sampling, ...]]  # per engine, used in turn
    trainer_temperatures: tuple[float, ...]
    tool_gap: tuple[int, int]  # the stretch of a reply that stands for a tool's output
    tool_text: str
    window_after: int  # the sliding window, less the median prompt's length
    other_weights_kl: float


_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_GPT2, _DISTIL, _PYTHIA = "openai-community/gpt2", "distilbert/distilgpt2", "EleutherAI/pythia-160m"
_TINY, _FIRST, _MEDIUM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM-135M", f"{_GPT2}-medium"

SPLITS = {
    "tune": Split(
        seed=11,
        prompts=(*PROMPTS["high entropy"], *PROMPTS["low entropy"][::2]),
        rounds=(
            Round(_SMALL, CT2, "int8_weights", plain=2, faulty=2, group_size=4, length=48),
            Round(_SMALL, LLAMA, "Q8_0"),
            Round(_SMALL, LLAMA, "F16"),
            Round(_SMALL, CT2, "int8", faulty=2),
            Round(_SMALL, LLAMA, "Q4_K_M"),
        ),
        settings={
            CT2: (
                Sampling(temperature=0.7),
                Sampling(repetition=1.2),
                Sampling(top_p=0.9),
                Sampling(repetition=1.3),
                Sampling(top_k=1),  # this engine's default
                Sampling(repetition=1.1),
                Sampling(top_k=50),
                Sampling(temperature=1.2),
            ),
            LLAMA: (
                Sampling(temperature=0.7, processed=True),
                Sampling(top_p=0.9, processed=True),
                Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, processed=True),
                Sampling(temperature=0.0, processed=True),
                Sampling(temperature=1.2, processed=True),
                Sampling(top_k=50, processed=True),
                Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),  # its defaults
                Sampling(presence=1.0, processed=True),
                Sampling(temperature=0.9, processed=True),
                Sampling(min_p=0.05, processed=True),
                Sampling(temperature=0.7, top_p=0.9, processed=True),
                Sampling(frequency=0.5, processed=True),
            ),
        },
        trainer_temperatures=(0.7, 1.2, 0.9, 1.1),
        tool_gap=(14, 20),
        tool_text='\n<tool_response>\n{"status": "ok", "rows": 3}\n</tool_response>\n',
        window_after=20,
        other_weights_kl=0.1,
    ),
    "tune_wide": Split(
        seed=12,
        prompts=(
            "How do bees make honey?",
            "Here is a letter to a friend who has moved abroad.",
            "A train leaves at 9:40 and travels 180 km at 60 km/h. Work out when it arrives.",
            "The history of the bicycle, in brief:",
            "Write a function that reverses a linked list, and explain each step.",
            "Three reasons to learn a second language, with an example of each:",
            "The detective opened the door, and then",
            "Compare cats and dogs as pets for someone who lives in a small flat and works late.",
            "Steps for baking bread: 1. Mix the flour and water. 2.",
            "Why do prices rise?",
            "The squares are 1, 4, 9, 16, 25, 36,",
            "A review of a film about a robot who wants to become a gardener:",
        ),
        rounds=(
            Round(_DISTIL, LLAMA, "Q8_0", plain=2),
            Round(_PYTHIA, CT2, "float32", plain=2, faulty=2),
            Round(_GPT2, LLAMA, "F16"),
            Round(_DISTIL, LLAMA, "Q4_0"),
            Round(_GPT2, CT2, "int8_weights", faulty=2),
            Round(_DISTIL, CT2, "int8", faulty=2),
            Round(_LARGER, CT2, "int8_weights", faulty=1),
        ),
        settings={
            CT2: (
                Sampling(temperature=0.6),
                Sampling(repetition=1.15),
                Sampling(top_p=0.8),
                Sampling(repetition=1.25),
                Sampling(top_k=20),
                Sampling(temperature=0.85),
                Sampling(temperature=1.3),
                Sampling(repetition=1.4),
            ),
            LLAMA: (
                Sampling(temperature=0.6, processed=True),
                Sampling(top_p=0.8, processed=True),
                Sampling(temperature=0.75, top_k=20, processed=True),
                Sampling(top_k=1, processed=True),
                Sampling(temperature=1.15, processed=True),
                Sampling(top_k=100, processed=True),
                Sampling(temperature=0.75, top_k=64, min_p=0.02),
                Sampling(presence=1.5, processed=True),
                Sampling(temperature=0.85, processed=True),
                Sampling(min_p=0.1, processed=True),
                Sampling(temperature=0.6, top_p=0.85, processed=True),
                Sampling(frequency=0.3, processed=True),
            ),
        },
        trainer_temperatures=(0.6, 1.3, 0.85, 1.15),
        tool_gap=(18, 23),
        tool_text="\nObservation: the search returned no results.\n",
        window_after=15,
        other_weights_kl=0.07,
    ),
    "held_out": Split(
        seed=14,
        prompts=(
            "What causes the seasons?",
            "Minutes of the parish council's meeting, held on Tuesday evening:",
            "A shop sells pens at 3 for 2 pounds. Work out what 18 pens cost.",
            "A short guide to repotting a house plant.",
            "Write a function that counts the vowels in a string, with a docstring.",
            "The lighthouse keeper had not seen a ship for weeks, until",
            "Four things to pack for a winter hike, and why each of them matters:",
            "Is it better to rent or to buy a home, for a young family that may move in "
            "five years?",
            "The capitals of Europe: France, Paris; Spain, Madrid; Italy,",
            "Explain recursion.",
            "Match report: the home side went behind early, but",
            "Dear customer, we are sorry to tell you that your order",
        ),
        rounds=(
            Round(_TINY, CT2, "float32", faulty=3, group_size=12, length=64),
            Round(_FIRST, LLAMA, "F16", group_size=4, length=48),
            Round(_TINY, CT2, "float32", plain=2, faulty=2, group_size=4, length=48),
            Round(_FIRST, LLAMA, "Q8_0", group_size=4, length=48),
            Round(_MEDIUM, CT2, "int8_weights", faulty=1),
            Round(_FIRST, LLAMA, "Q4_K_M"),
            Round(_FIRST, CT2, "int8_weights", faulty=2, group_size=10, length=56),
        ),
        settings={
            CT2: (
                Sampling(temperature=0.8),
                Sampling(repetition=1.18),
                Sampling(top_p=0.85),
                Sampling(repetition=1.35),
                Sampling(top_k=40),
                Sampling(temperature=1.25),
                Sampling(temperature=0.65),
                Sampling(repetition=1.12),
            ),
            LLAMA: (
                Sampling(temperature=0.8, processed=True),
                Sampling(top_p=0.95, processed=True),
                Sampling(temperature=0.7, top_k=30, processed=True),
                Sampling(presence=0.8, processed=True),
                Sampling(temperature=1.25, processed=True),
                Sampling(top_k=40, processed=True),
                Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),  # its defaults
                Sampling(frequency=0.6, processed=True),
                Sampling(temperature=0.65, processed=True),
                Sampling(min_p=0.07, processed=True),
                Sampling(temperature=0.8, top_p=0.92, processed=True),
                Sampling(temperature=0.0, processed=True),
            ),
        },
        trainer_temperatures=(0.65, 1.25, 0.8, 1.12),
        tool_gap=(16, 21),
        tool_text="\n[tool] 404: the page could not be found\n",
        window_after=18,
        other_weights_kl=0.08,
    ),
}
SPLITS["tune_large"] = replace(
    SPLITS["tune_wide"],
    seed=13,
    rounds=(
        Round(_DISTIL, CT2, "float32", faulty=4, group_size=8, length=56),
        Round(_SMALL, LLAMA, "F16", group_size=4, length=48),
        Round(_PYTHIA, CT2, "int8_weights", faulty=4, group_size=4, length=48),
    ),
    settings={CT2: SPLITS["tune"].settings[CT2], LLAMA: SPLITS["tune"].settings[LLAMA][4::2]},
)
