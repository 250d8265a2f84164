import pytest

from vitfast.cli import _parser
from vitfast.cli._config import Parser
from vitfast.cli._training import add_training_options, settings_from


def parse(*arguments, **defaults):
    parser = Parser()
    command = parser.add_subparsers().add_parser("fit")
    command.add_argument("--text", nargs="+")
    add_training_options(command, **defaults)
    return parser.parse_args(["fit", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", 'out = "run"\nbatch_size = 4\nlr = 1e-3\nresume = true\ntext = ["a", "b"]'),
        ("a.YAML", "\ufeffout: run\r\nBatch-Size: 4\r\nlr: 1e-3\r\nresume: yes\r\ntext: [a, b]"),
        ("a.json", '{"out": "run", "batch-size": 4, "lr": 0.001, "resume": true, "text": ["a", "b"]}'),
    ],
)
def test_flags_win_over_a_config_file(tmp_path, name, content):
    (path := tmp_path / name).write_text(content, encoding="utf-8")
    settings = settings_from(args := parse("--batch-size", 8, "--config", path))
    assert (settings.out, settings.batch_size, settings.lr, settings.resume) == ("run", 8, 1e-3, True)
    assert args.text == ["a", "b"]


def test_a_misspelt_option_is_named(tmp_path, capsys):
    (path := tmp_path / "a.toml").write_text("bach_size = 4")
    with pytest.raises(SystemExit):
        parse("--config", path)
    assert "'bach_size' is not an option" in capsys.readouterr().err


def test_given_epochs_win_over_default_steps():
    assert settings_from(parse("--out", "run", steps=7)).steps == 7
    assert settings_from(parse("--out", "run", "--epochs", 2, steps=7)).steps is None


def test_the_command_is_kept_with_its_config_spelt_out(tmp_path):
    (path := tmp_path / "a.toml").write_text("lr = 0.5")
    command = settings_from(parse("--out", "run", "--config", path)).command
    assert command[command.index("fit") :][:5] == ["fit", "--lr=0.5", f"--config={path}", "--out", "run"]


PRETRAIN = "vit-bert pretrain --images a --text b"
CAPTION = "oscar finetune caption --model a --train b"


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        (f"{PRETRAIN} --beta 0.3 --text-teacher t --alpha 0.2", []),
        (f"{PRETRAIN} --no-masking", []),
        (f"{PRETRAIN} --no-masking --beta 0.5 --inter 3", ["--beta", "--interval"]),
        (f"{PRETRAIN} --alpha 0.2", ["--alpha"]),
        (f"{PRETRAIN} --only images --text-teacher t --temperature 2", ["--text-teacher", "--temperature"]),
        (f"{PRETRAIN} --steps 5 --epochs 2 --eval-every 2", ["--epochs", "--eval-every"]),
        (f"{PRETRAIN} --epochs 2 --eval-every 2 --eval-text c", []),
        (f"{CAPTION} --num-beams 3 --samples 2", ["--num-beams", "--samples"]),
        (f"{CAPTION} --valid c --num-beams 3 --constrained --length-penalty 2", ["--length-penalty"]),
        ("vinvl train --data a --aliases b", ["--aliases"]),
    ],
)
def test_an_option_that_can_have_no_effect_is_named(recwarn, tmp_path, line, idle):
    settings_from(_parser().parse_args([*line.split(), "--out", str(tmp_path)]))
    assert [str(warning.message).split()[0] for warning in recwarn] == idle
