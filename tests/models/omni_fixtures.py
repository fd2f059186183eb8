"""A tiny Qwen3-Omni checkpoint in the published layout, and what transformers makes of
conversations with it.
"""

import base64
import io
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import av
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from streamflow import Audio
from streamflow.model import Setup
from streamflow.partitions.frontend.admission import Pacing
from streamflow_models.qwen3_omni import MODEL
from tests.building import build
from tests.runtime.cluster import Cluster
from tests.sync_guard import guard_all

TINY_CONFIG = Path(__file__).parent / "data/qwen3_omni_tiny_config.json"
TALKER_STEPS = 24
NEW_TOKENS = 10
CONTROLS = {
    "<|im_start|>": 257,
    "<|im_end|>": 258,
    "<|vision_start|>": 265,
    "<|vision_end|>": 266,
    "<|image_pad|>": 268,
    "<|video_pad|>": 269,
    "<|audio_start|>": 282,
    "<|audio_end|>": 283,
    "<|audio_pad|>": 288,
}
ROLES = {"system": 300, "user": 301, "assistant": 302}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% "
    "endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PREPROCESSOR = {"patch_size": 16, "merge_size": 2, "min_pixels": 3136, "max_pixels": 400_000}
PREPROCESSOR |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def randomise(model):
    """The default initialisation leaves routers at zero and the waveform silent, which any code
    would match.
    """
    torch.manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.normal_()
        if "embed" in name and weight.ndim == 2:
            continue
        if weight.ndim > 1:
            fan_in = weight.shape[-1] if "experts" in name else weight[0].numel()
            quiet = name.startswith("code2wav.decoder") and ("conv2" in name or "decoder.6" in name)
            weight /= fan_in**0.5 * (10 if quiet else 1)
        else:
            weight.mul_(0.1).add_(
                1 if name.endswith("weight") else 0.5 if name.endswith(("scale", "gamma")) else 0
            )


def with_token_ids(config, source):
    """`config`, for the tokenizer that `source` goes with."""
    own = {
        key: source[key]
        for key in config
        if key.endswith("_token_id") and not key.startswith("codec")
    }
    parts = {
        key: with_token_ids(config[key], source[key])
        for key in ("thinker_config", "talker_config")
        if key in config
    }
    return config | own | parts


def save_model(folder, config, shard_size):
    (folder / "config.json").write_text(json.dumps(config))
    model = transformers.Qwen3OmniMoeForConditionalGeneration(
        transformers.AutoConfig.from_pretrained(folder)
    ).eval()
    randomise(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    # Or audio with an image crashes it.
    model.talker.config.audio_config = model.thinker.config.audio_config
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    (folder / "generation_config.json").write_text(
        json.dumps({"talker_max_new_tokens": TALKER_STEPS})
    )
    return model


def save_tokenizer(folder):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = (
        {word: token for token, word in enumerate(sorted(byte_level.alphabet()))} | CONTROLS | ROLES
    )
    vocabulary |= {f"<{token}>": token for token in set(range(310)) - set(vocabulary.values())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(CONTROLS))
    backend.add_tokens(list(ROLES))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))


class Clip(NamedTuple):
    """Lossless. It has as many frames as are sampled from it, and a size that is kept."""

    frames: np.ndarray
    rate: int
    sound: Audio | None = None

    def to_file(self):
        with av.open(file := io.BytesIO(), "w", "matroska") as container:
            video = container.add_stream("ffv1", self.rate, pix_fmt="bgr0")
            video.height, video.width = self.frames.shape[1:3]
            if self.sound:
                track = container.add_stream("pcm_s16le", self.sound.rate, layout="mono")
                frame = av.AudioFrame.from_ndarray(
                    np.frombuffer(self.sound.to_pcm16(), "<i2")[None], "s16", "mono"
                )
                frame.sample_rate = self.sound.rate
                container.mux([*track.encode(frame), *track.encode(None)])
            for pixels in self.frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(video.encode(None))
        return file.getvalue()


def sound(seconds, seed=0):
    rng = np.random.default_rng(seed)
    time = np.arange(int(seconds * 16000)) / 16000
    samples = 0.4 * np.sin(
        2 * np.pi * (200 + 900 * rng.random()) * time * (1 + time)
    ) + 0.05 * rng.normal(size=len(time))
    return Audio.from_pcm16(Audio(samples, 16000).to_pcm16(), 16000)


def picture(width, height, seed=0):
    blots = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC)


def clip(count, rate, seed=0, sound=None):
    return Clip(np.stack([picture(416, 320, seed + index) for index in range(count)]), rate, sound)


def saved(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def as_openai(conversation):
    """A conversation is a list of (role, part, ...)."""

    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        if isinstance(value, Audio):
            audio = {"data": base64.b64encode(value.to_wav()).decode(), "format": "wav"}
            return {"type": "input_audio", "input_audio": audio}
        if isinstance(value, Clip):
            return {
                "type": "video_url",
                "video_url": {"url": data_url(value.to_file()), "use_audio": bool(value.sound)},
            }
        return {"type": "image_url", "image_url": {"url": data_url(saved(value))}}

    return [
        {"role": role, "content": [part(value) for value in parts]} for role, *parts in conversation
    ]


class Expected(NamedTuple):
    prompt: list
    tokens: list
    text: str
    codes: list
    samples: np.ndarray


class Reference:
    """Its prompts are written out here, with none of the code under test."""

    def __init__(self, folder, config=None):
        self.folder = folder
        self.model = save_model(
            folder, config or json.loads(TINY_CONFIG.read_text()), "2GB" if config else "1MB"
        )
        self._save_tokenizer()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._features = transformers.WhisperFeatureExtractor(feature_size=128)
        self._images = Qwen2VLImageProcessorPil(**PREPROCESSOR)

    def generate(self, conversation, voice="ethan", max_tokens=NEW_TOKENS, **options):
        media = {"mel": [], "images": [], "clips": []}
        ids = torch.tensor([self.tokenizer.encode(self._text(conversation, media))])
        end = self.model.config.im_end_token_id
        options = (
            {"talker_max_new_tokens": TALKER_STEPS, "thinker_eos_token_id": end}
            | self._inputs(**media)
            | options
        )
        code2wav = self.model.code2wav
        with mock.patch.object(code2wav, "chunked_decode", wraps=code2wav.chunked_decode) as decode:
            sequence, samples = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                speaker=voice,
                thinker_max_new_tokens=max_tokens,
                thinker_do_sample=False,
                talker_do_sample=False,
                **options,
            )
        tokens = [token for token in sequence[0, ids.shape[1] :].tolist() if token != end]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        codes = decode.call_args[0][0][0].T.tolist()
        return Expected(ids[0].tolist(), tokens, text, codes, samples.flatten().numpy())

    def _save_tokenizer(self):
        save_tokenizer(self.folder)

    def _text(self, conversation, media):
        text = ""
        for role, *parts in conversation:
            content = "".join(self._spell(part, media) for part in parts)
            text += f"<|im_start|>{role}\n{content}<|im_end|>\n"
        return f"{text}<|im_start|>assistant\n"

    def _spell(self, part, media):
        if isinstance(part, str):
            return part
        if isinstance(part, Audio):
            return f"<|audio_start|>{'<|audio_pad|>' * self._hear(part, media)}<|audio_end|>"
        if isinstance(part, Clip):
            media["clips"].append(part)
            times = [group * 2 / part.rate * 13 for group in range(len(part.frames) // 2)]
            rows = [(time, "<|video_pad|>") for time in times for _ in range(10 * 13)]
            if not part.sound:
                return f"<|vision_start|>{'<|video_pad|>' * len(rows)}<|vision_end|>"
            rows += [(time, "<|audio_pad|>") for time in range(self._hear(part.sound, media))]
            pads = "".join(pad for _, pad in sorted(rows, key=lambda row: row[0]))
            return f"<|vision_start|><|audio_start|>{pads}<|audio_end|><|vision_end|>"
        media["images"].append(part)
        rows = len(self._images(part)["pixel_values"]) // 4
        return f"<|vision_start|>{'<|image_pad|>' * rows}<|vision_end|>"

    def _hear(self, audio, media):
        features = self._features(
            audio.samples, sampling_rate=16000, padding=True, truncation=False
        )
        media["mel"].append(mel := torch.from_numpy(features["input_features"][0]).T)
        return len(mel) // 100 * 13 + (len(mel) % 100 + 7) // 8

    def _inputs(self, mel, images, clips):
        inputs = dict(self._images(images, return_tensors="pt")) if images else {}
        if mel:
            pad = torch.nn.utils.rnn.pad_sequence
            inputs["input_features"] = pad(mel, batch_first=True).mT
            inputs["feature_attention_mask"] = pad(
                [torch.ones(len(m), dtype=torch.int64) for m in mel], batch_first=True
            )
        if clips:
            # An image's patches hold it twice over in time. A video's hold two successive frames
            # instead.
            frames = self._images(
                [Image.fromarray(frame) for clip in clips for frame in clip.frames],
                return_tensors="pt",
            )
            patches = frames["pixel_values"].view(-1, 2, 20 * 26, 3, 2, 256)[:, :, :, :, 0]
            inputs["pixel_values_videos"] = patches.permute(0, 2, 3, 1, 4).reshape(-1, 3 * 2 * 256)
            inputs["video_grid_thw"] = torch.tensor(
                [[len(clip.frames) // 2, 20, 26] for clip in clips]
            )
            inputs["video_second_per_grid"] = torch.tensor([2 / clip.rate for clip in clips])
            if clips[0].sound:
                inputs |= {"use_audio_in_video": True, "talker_use_audio_in_video": True}
        return inputs


class PublishedReference(Reference):
    """The tiny model with the published tokenizer.

    The published chat template writes its prompts.
    """

    def __init__(self, folder, published):
        self._published = published
        whole = json.loads((published / "config.json").read_text())
        config = with_token_ids(json.loads(TINY_CONFIG.read_text()), whole)
        config["thinker_config"]["text_config"]["vocab_size"] = whole["thinker_config"][
            "text_config"
        ]["vocab_size"]
        super().__init__(folder, config)

    def _save_tokenizer(self):
        shutil.copytree(
            self._published / "tokenizer",
            self.folder,
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )

    def _text(self, conversation, media):
        def typed(part):
            if isinstance(part, str):
                return {"type": "text", "text": part}
            return {"type": "audio" if isinstance(part, Audio) else "image"}

        template = json.loads((self.folder / "chat_template.json").read_text())["chat_template"]
        messages = [
            {"role": role, "content": list(map(typed, parts))} for role, *parts in conversation
        ]
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        whole = (
            self._spell(part, media)
            for _, *parts in conversation
            for part in parts
            if not isinstance(part, str)
        )
        return re.sub(r"<\|\w+_start\|><\|\w+_pad\|><\|\w+_end\|>", lambda _: next(whole), text)


CONVERSATIONS = {
    "text": [("user", "Why is the sky blue? おはよう")],
    "audio": [("user", sound(9.37), "What is this?")],
    "brief audio": [("user", sound(0.43, seed=1))],
    "image": [("system", "Be brief."), ("user", "Look: ", picture(150, 90), " What is it?")],
    "video": [("user", clip(4, rate=3), "What happens?")],
    "video with sound": [("user", clip(6, rate=2, seed=9, sound=sound(2.9, seed=2)), "And here?")],
    "turns": [
        ("system", "Be kind."),
        ("user", "Hello"),
        ("assistant", "Good day."),
        ("user", "Who are you?"),
    ],
    "mixed turns": [
        ("user", picture(20, 31, seed=1), sound(1.5, seed=3), "First."),
        ("assistant", "I see."),
        ("user", clip(4, rate=7, seed=20), picture(1000, 700, seed=2), sound(2.0, seed=4)),
    ],
}


def assert_matches(reply, expected):
    assert (reply["prompt_tokens"], reply["token_ids"]) == (len(expected.prompt), expected.tokens)
    assert reply["text"] == expected.text
    assert reply["codes"] == expected.codes
    np.testing.assert_allclose(reply["samples"], expected.samples, atol=1e-4, rtol=0)


def component(node, folder, device="cpu", random_weights=False, **settings):
    kind = MODEL.nodes(MODEL.tasks)[node].component
    return build(
        kind,
        Setup(kind.Settings(**settings), torch.device(device), {"omni": folder}, random_weights),
    )


class Omni(Cluster):
    """The real components in this process, a partition to a host unless `together`.

    It notes steps and codes.
    """

    def __init__(self, folder, guarded=False, seed=0, together=False, by_deadline=True, **settings):
        components = {
            node: component(node, folder, **settings.get(node, {}))
            for node in MODEL.nodes(MODEL.tasks)
        }
        if guarded:
            guard_all(components)
        placement = dict.fromkeys(components, "thinker") | (
            {} if together else {"talker": "talker", "code2wav": "code2wav"}
        )
        super().__init__(MODEL, placement, components, seed, pacing=Pacing(by_deadline))
        self.steps = []
        self.codes = {}
        for node, part in components.items():
            part.engine._run = self._noting_steps(node, part.engine._run)
        components["code2wav"].decode = self._noting_codes(components["code2wav"].decode)

    def start(self, conversation, task="converse", **params):
        messages = MODEL.tasks[task].inputs["messages"].intake("messages", self.manager.facts)
        params = {"temperature": 0, "max_tokens": NEW_TOKENS} | params
        return self.open(task, {"messages": messages.accept(as_openai(conversation))}, **params)

    def ask(self, *conversations, task="converse", seed=0, **params):
        """For each conversation, the usage with `text`, `codes` and `samples` added."""
        self.codes.clear()
        sessions = [
            self.start(each, task, seed=seed + n, **params) for n, each in enumerate(conversations)
        ]
        replies = self.finish(*sessions)
        assert [session.error for session in sessions] == [None] * len(sessions)
        return [
            reply["usage"][0]
            | {"text": "".join(reply["text"]), "codes": self.codes.get(seed + n, [])}
            | {
                "samples": np.concatenate(
                    [np.zeros(0), *(audio.samples for audio in reply["audio"])]
                )
            }
            for n, reply in enumerate(replies)
        ]

    def _noting_steps(self, node, run):
        return lambda batch: self.steps.append((node, len(batch))) or run(batch)

    def _noting_codes(self, decode):
        return lambda call, chunk: (
            self.codes.setdefault(call.params.seed, []).extend(chunk.new) or decode(call, chunk)
        )
