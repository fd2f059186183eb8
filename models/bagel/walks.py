"""BAGEL's nodes and Walks.

A context is built a segment at a time, and stays in its worker between Walks.
"""

from streamflow.graph import Keep, Loop, Node, Parallel, Stream, Turn, Walk

from ..common.conversation import write_reply
from .painter import Painter
from .reader import Reader
from .vae import VaeDecoder, VaeEncoder
from .vit import Vit

vit = Node("vit", Vit)
llm = Node("llm", Reader)
vae_encoder = Node("vae_encoder", VaeEncoder)
vae_decoder = Node("vae_decoder", VaeDecoder)
main, cfg_text, cfg_img = (Node(name, Painter) for name in ("main", "cfg_text", "cfg_img"))


@Walk
def prefill_text(context: Stream, texts: Stream) -> dict[str, Keep]:
    return {"context": Keep(llm.read(context, texts))}


@Walk
def prefill_vit(context: Stream, pixels: Stream) -> dict[str, Keep]:
    return {"context": Keep(llm.look(context, vit.see(pixels)))}


@Walk
def prefill_vae(context: Stream, pixels: Stream, noise: Stream) -> dict[str, Keep]:
    return {"context": Keep(main.absorb(context, vae_encoder.encode(pixels, noise)))}


@Walk
def decode(context: Stream, texts: Stream) -> dict[str, Stream]:
    return write_reply(llm, *llm.prompt(context, texts)).outputs


@Walk
def ponder(context: Stream, texts: Stream) -> dict[str, Stream]:
    """The thought goes both to the client and to the task."""
    return dict.fromkeys(
        ("text", "thought"), write_reply(llm, *llm.prompt(context, texts)).outputs["text"]
    )


@Walk
def generate(
    noise: Stream, whole: Stream, without_text: Stream, without_images: Stream, steps: Stream
) -> dict[str, Stream]:
    guidance = Parallel(
        lambda canvas: main.velocity(canvas, whole.repeated(), "main"),
        lambda canvas: cfg_text.velocity(canvas, without_text.repeated(), "cfg_text"),
        lambda canvas: cfg_img.velocity(canvas, without_images.repeated(), "cfg_img"),
    )

    def step(canvas: Stream) -> Turn:
        canvas, progress, shown = main.advance(canvas, *guidance(canvas))
        return Turn(carry=canvas, emit=(progress, shown))

    canvas, usage = main.begin(noise, whole)
    _, progress, shown = Loop(step, limit=steps)(canvas)
    preview, image, latent = vae_decoder.decode(shown)
    return {
        "progress": progress,
        "preview": preview,
        "image": image,
        "latent": latent,
        "usage": usage,
    }
