"""Serve a policy to robots, over openpi's websocket protocol and OpenVLA's POST /act."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import ModelSettings, read_model_settings
from vla_rl.config.recipe import parse_overrides
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, require_extra
from vla_rl.serving import access
from vla_rl.utils import console, limits

_MAX_BATCH = 16


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT", help="a run folder (its latest checkpoint), a checkpoint or a Hub id")
    add(
        "overrides",
        metavar="model.key=value",
        nargs="*",
        default=[],
        help="what the checkpoint does not record, such as model.preset=oft",
    )
    add("--host", default="127.0.0.1", help="address to listen on; default: 127.0.0.1, this machine only")
    add("--port", type=_integer(0, 65535), default=8000, help="default: 8000; 0 picks a free one")
    add("--api-key-file", metavar="FILE", help=f"holds the key that clients must send; default: ${access.KEY_VARIABLE}")
    add("--device", type=_device, default="auto", help="cpu, cuda or cuda:N; default: cuda if there is a GPU")
    add("--precision", choices=["float32", "bf16"], help="default: bf16 on a GPU, float32 on the CPU")
    add("--instruction", metavar="TEXT", help="for requests without one, such as those of openpi's ALOHA client")
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--max-batch", type=_integer(1, 1024), metavar="N", help=f"most requests in one batch; default: {_MAX_BATCH}"
    )
    either("--deterministic", action="store_true", help="one request per batch, bit-equal to eval's deterministic=true")
    add("--max-clients", type=_integer(1, 10_000), default=128, metavar="N", help="served at once; default: 128")
    add("--max-request-mib", type=_integer(1, 1024), default=32, metavar="N", help="largest request; default: 32")


def run(arguments: Namespace) -> None:
    require_extra("aiohttp", "serve")
    from vla_rl.serving.protocols import check_instruction
    from vla_rl.serving.server import Options, Server
    from vla_rl.serving.shutdown import serve_until_signal

    model = _model_settings(arguments)
    if arguments.instruction is not None:
        if not arguments.instruction.strip():
            raise InputError(
                "--instruction is empty. Is a shell variable unset? Give the text, or leave the option out."
            )
        check_instruction(arguments.instruction, "--instruction")
    options = Options(
        max_batch=1 if arguments.deterministic else arguments.max_batch or _MAX_BATCH,
        max_clients=arguments.max_clients,
        max_request_bytes=arguments.max_request_mib * limits.MIB,
        instruction=arguments.instruction,
        key=access.read_key(None if arguments.api_key_file is None else expand_home(arguments.api_key_file)),
    )
    with access.reserve(arguments.host, arguments.port) as reserved:
        if not (options.key or access.is_loopback(reserved)):
            console.warn(
                f"anyone who can reach {access.address_of(reserved)} can use this policy. "
                f"Set {access.KEY_VARIABLE} or --api-key-file."
            )
        checkpoint = open_checkpoint(model)
        console.say(checkpoint.describe())
        from vla_rl.serving.loading import load_for_serving

        policy = load_for_serving(checkpoint, arguments.device, arguments.precision, arguments.deterministic)
        key = "required" if options.key else "none"
        console.say(f"  cameras={','.join(policy.cameras)} device={policy.device} api_key={key}")
        server = Server(policy, options)
        serve_until_signal(server, reserved)
    console.say(f"Answered {server.answered} requests in {server.batcher.batches} batches, refused {server.refused}")


def _model_settings(arguments: Namespace) -> ModelSettings:
    given = parse_overrides(arguments.overrides)
    if "model.path" in given:
        raise InputError(f"model.path would be ignored, since {arguments.source} is the checkpoint. Give only one.")
    for key in given:
        if (name := key.replace("-", "_")) in vars(arguments).keys() - {"command", "source", "overrides"}:
            raise InputError(f"{key} is an option of this command. Write it as --{name.replace('_', '-')}.")
    model = read_model_settings(given | {"model.path": arguments.source})
    if model.adapt:
        raise InputError("model.adapt=true would serve untrained weights. Fine-tune with `vla-rl sft` first.")
    return model


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise ArgumentTypeError(f"{text!r} is none of auto, cpu, cuda and cuda:N")
    return text
