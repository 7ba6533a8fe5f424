"""The `sluice` program as a user runs it: help, flags, complete, chat, pull, explain and serve."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import urllib.request

import httpx
import pytest
from programs import CHECKPOINTS, CONFIGS, DENSE, HYBRID, ON_CPU, environment, program, refusal, sluice

COMMANDS = ["serve", "chat", "complete", "pull", "explain", "bench"]
GREEDY = [*ON_CPU, "--temperature", "0"]


def explain(model, *flags, env=None):
    return json.loads(sluice("explain", CONFIGS / model, "--json", *flags, env=env).stdout)


def test_help_lists_the_commands_and_each_has_an_example():
    for command in COMMANDS:
        assert f"\n  {command} " in sluice().stdout
        assert f"\n  sluice {command} " in sluice(command, "--help").stdout
    assert sluice("help", "serve").stdout == sluice("serve", "--help").stdout
    assert sluice("--version").stdout.startswith("sluice 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["srve"], "'srve' is not a command"),
        (["serve"], "name a model"),
        (["serve", DENSE, "--model", HYBRID], "name the model once"),
        (["serve", DENSE, "stray"], "unexpected argument 'stray'"),
        (["serve", DENSE, "--enable_lora"], "--enable-lora is not supported;"),
        (["serve", "--lora-modules", "a=b", DENSE], "--lora-modules is not supported"),
        (["explain", DENSE, "--hf-overrides", "[]"], "--hf-overrides must be a JSON object"),
        (["explain", DENSE, "--hf-overrides", '{"rope_scaling": {"rope_type": "odd"}}'], 'rope_type is "odd"'),
        (["explain", HYBRID, "--hf-overrides", '{"num_hidden_layers": 1}'], "keeps num_hidden_layers in text_config"),
        (["serve", DENSE, "-tp", "0"], "--tensor-parallel-size must be at least 1"),
        (["serve", DENSE, "--dtype=float16"], "--precision sets dtypes"),
        (["serve", DENSE, "--speculative-config", '{"method": "medusa"}'], "medusa"),
        (["serve", DENSE, "--speculative_config.method", "ngram", "--speculative-config.no_such=1"], "no_such"),
        (["serve", DENSE, "--hf-overrides", "{}", "--hf-overrides.a", "1"], "either as JSON or with dotted keys"),
        (["serve", DENSE, "--structured-outputs-config.backend", "guidance"], "XGrammar's"),
        (["complete", DENSE, "hi", *ON_CPU, "--reasoning-config.reasoning_end_str", "Done."], "closing tag"),
        (["serve", DENSE, "--block-size"], "--block-size needs a value"),
        (["serve", DENSE, "--port"], "--port needs a value"),
        (["serve", DENSE, "--max-model-length=4k"], "did you mean --max-model-len?"),
        (["serve", DENSE, "--gpu-memory-utilisation", "0.5"], "did you mean --gpu-memory-utilization?"),
        (["complete", DENSE, "hi", "--temprature", "0"], "did you mean --temperature?"),
        (["serve", "--api-key", "key", DENSE], "name a model before the flags"),
        (["serve", DENSE, "--port", "70000"], "--port must be at most 65535"),
        (["serve", DENSE, "--max-model-len", "lots"], "--max-model-len takes a whole number"),
        (["serve", DENSE, "--max-num-seqs", "0"], "--max-num-seqs must be at least 1"),
        (["serve", DENSE, "--device", "tpu"], "use one of auto, cpu, cuda"),
        (["complete", DENSE], "sluice complete MODEL PROMPT"),
        (["complete", DENSE, "hi", "--temperature", "nan"], "--temperature takes a number"),
        (["complete", DENSE, "hi", *ON_CPU, "--top-p", "2"], "top_p must be"),
        (["complete", DENSE, "hi", *ON_CPU, "--max-model-len", "1M"], "--max-model-len 1048576 exceeds"),
        (["complete", DENSE, "hi", *ON_CPU, "--max-model-len", "2k", "--kv-cache-memory-bytes", "1M"], "use at most"),
        (
            ["complete", CONFIGS / "Qwen3.8-2.4T-A95B", "hi", *ON_CPU, "--load-format=dummy", "--skip-tokenizer-init"],
            "quantised checkpoint",
        ),
        (["complete", DENSE, "hi", *ON_CPU, "--reasoning-parser=x"], "sluice: --reasoning-parser 'x' is unknown"),
        (["serve", DENSE, *ON_CPU, "--port=0", "--override-generation-config", '{"top_p": 0}'], "must be above 0"),
        (["explain", CHECKPOINTS], "config.json"),
        (["explain", DENSE, "--batch", "0"], "the step is empty"),
        (["explain", DENSE, "--precision", "speed=f32"], "'speed' is not a role"),
        (["explain", DENSE, "--kv-cache-dtype", "fp8", "--precision", "kv_cache=bf16"], "disagree"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    assert message in refusal(*arguments)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_an_emptied_file_is_named(tmp_path, name):
    shutil.copytree(DENSE, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("")
    assert f"/{name}" in refusal("complete", tmp_path, "hi", *ON_CPU)


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=lambda model: model.name)
def test_complete_writes_what_transformers_does(model):
    case = json.loads((model / "reference.json").read_text())["cases"][0]
    run = sluice("complete", model, case["prompt"], *GREEDY, "--max-tokens", len(case["output_ids"]))
    assert run.stdout == case["output_text"] + "\n"


def test_a_seed_repeats_its_text():
    def text(seed):
        return sluice(
            "complete",
            "--model",
            DENSE,
            *ON_CPU,
            "--temperature=5",
            "--top-k=0",
            f"--seed={seed}",
            "--max-tokens=20",
            "--",
            "--a_b",
        ).stdout

    assert text(1) == text(1) != text(2)


def test_a_pasted_vllm_command_runs_with_notices():
    pasted = "--trust-remote-code --tensor_parallel_size 1 --no-enable-chunked-prefill --block_size 16"
    pasted += " --limit-mm-per-prompt.video 0"
    run = sluice("complete", *pasted.split(), DENSE, "Monday,", *GREEDY, "--max_tokens=2", "--max_model_len", "1.5k")
    assert run.stderr.count("has no effect") == 3
    assert "context 1500" in run.stderr


def test_a_context_that_does_not_fit_is_cut_with_a_warning():
    run = sluice("complete", DENSE, "Monday,", *GREEDY, "--max-tokens=2", "--kv-cache-memory-bytes=1M")
    assert "the longest that does" in run.stderr


def test_chat_answers_each_line_and_clears():
    def chat(lines):
        return sluice("chat", DENSE, *GREEDY, "--max-tokens=40", stdin=lines).stdout

    once = chat("Hello\n")
    assert once.strip()
    assert chat("\ufeffHello\r\n\r\n/clear\r\nHello\r\n/exit\r\nHello\r\n") == once * 2


def test_a_tokenizer_of_a_larger_model_gets_a_warning(tmp_path):
    config = json.loads((DENSE / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 1024}))
    flags = ["a", *GREEDY, "--max-tokens=1", "--load-format=dummy", "--tokenizer", DENSE]
    assert "the model only 1024" in sluice("complete", tmp_path, *flags).stderr
    assert "the model only" not in sluice("complete", DENSE, *flags).stderr


def test_chat_keeps_reasoning_apart_from_the_answer():
    run = sluice("chat", HYBRID, *GREEDY, stdin="Hello\n", env={"VLLM_LOGGING_LEVEL": "ERROR"})
    assert run.stderr.strip()
    assert run.stderr.endswith("\n\n")


def test_a_chat_at_a_terminal_outlives_ctrl_c_and_a_bad_line():
    keyboard, terminal = pty.openpty()
    endless = ["--load-format=dummy", "--max-model-len=32K"]
    command = [program("sluice"), "chat", DENSE, *GREEDY, *endless, "--chat-template={{ 'a' }}"]
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as chat:
        try:
            os.write(keyboard, b"caf\xe9\nHello\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            os.write(keyboard, b"/exit\n")
            output, log = chat.communicate(timeout=60)
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert chat.returncode == 0
    assert len(output) < 30_000
    assert b"not UTF-8" in log


def test_pull_prints_the_folder():
    assert sluice("pull", DENSE).stdout == f"{DENSE}\n"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_explain_adds_up(device):
    plan = explain("Qwen3.6-27B", "--device", device)
    launches = plan["launches"]
    assert all(launch["kernel"] for launch in launches)
    for launch in launches:
        assert launch["bytes"] == launch["weight_bytes"] + sum(part["bytes"] for part in launch["traffic"])
    totals = [plan[f"{kind}_bytes_per_step"] for kind in ("weight", "state", "activation")]
    assert sum(totals) == sum(launch["bytes"] for launch in launches)
    # 26.9 billion bf16 parameters, less the 1.27 billion of the embedding, of which a step reads one row.
    assert totals[0] == pytest.approx(2 * (26.9e9 - 1.27e9), rel=0.01)


def test_explain_follows_the_precision_flags():
    def gdn_output(plan):
        return plan["precision"]["gdn_output"], plan["activation_bytes_per_step"]

    flags = ["Qwen3.6-35B-A3B-NVFP4", "--device", "cuda", "--prefill", "1K"]
    narrow = explain(*flags)
    wide = gdn_output(explain(*flags, "--precision", "gdn_output=f32"))
    assert (gdn_output(narrow)[0], wide[0]) == ("bf16", "f32")
    assert wide[1] > gdn_output(narrow)[1]
    assert gdn_output(explain(*flags, env={"VT_GDN_OUT_BF16": "0"})) == wide
    small = explain(*flags, "--kv-cache-dtype", "fp8")
    assert small["precision"]["kv_cache"] == "fp8"
    assert small["state_bytes_per_step"] < narrow["state_bytes_per_step"]


def test_overrides_give_what_an_edited_config_does(tmp_path):
    config = json.loads((CONFIGS / "Qwen3.6-27B/config.json").read_text())
    changes = {"intermediate_size": 1024}
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    overridden = explain("Qwen3.6-27B", "--device=cuda", "--hf-overrides", json.dumps({"text_config": changes}))
    assert overridden == explain(tmp_path, "--device=cuda") != explain("Qwen3.6-27B", "--device=cuda")


def test_explain_folds_the_layers():
    text = sluice("explain", CONFIGS / "Qwen3.6-27B-NVFP4", "--device", "cuda", "--batch", "8").stdout
    assert len(text.splitlines()) < 50
    assert any(line.split()[:1] == ["mlp.down_proj"] and " 64 " in line for line in text.splitlines())
    assert "time at the bound" in text
    on_cpu = sluice("explain", CONFIGS / "Qwen3-0.6B", "--device", "cpu").stdout
    kernels = [line.split()[1] for line in on_cpu.splitlines() if line.startswith("  self_attn ")]
    assert len(kernels) == len(set(kernels)) > 0


def test_a_taken_port_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in refusal("serve", CHECKPOINTS, "--port", port)


def test_serve_takes_its_flags_and_the_key_from_the_environment(serve):
    flags = [
        "--served-model-name",
        "a",
        "b",
        "--max-model-len",
        "1K",
        "--allowed-origins",
        '["http://a.test", "http://page.test"]',
    ]
    with serve(DENSE, *ON_CPU, *flags, env={"VLLM_API_KEY": "secret"}) as server:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{server.url}/v1/models")
        headers = {"Authorization": "Bearer secret", "Origin": "http://page.test"}
        models = json.load(urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/models", headers=headers)))
    assert [(model["id"], model["max_model_len"]) for model in models["data"]] == [("a", 1024), ("b", 1024)]


def test_serve_outlives_the_reader_of_its_log():
    command = [program("sluice"), "serve", DENSE, *ON_CPU, "--port=0"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "http://127.0.0.1:" in line)
            server.stderr.close()
            urllib.request.urlopen(f"{url}/health")
        finally:
            server.terminate()  # which it logs
    assert server.returncode == 0


def test_serve_reads_a_config_file_and_the_command_line_wins(serve, tmp_path):
    lines = [
        "\ufeff# saved on Windows",
        "model: other",
        "port: 1",
        "served_model_name: [a, '1.50']",
        "max-model-len: 1K",
        "api-key: [old]",
        "enforce-eager: true",
        "skip-tokenizer-init: false",
        "revision:",
        "chat-template: '{{ kept | tojson }}'",
        "default-chat-template-kwargs: {kept: [false, 'false', 2, 0.5, null, {a: b}]}",
    ]
    (tmp_path / "flags.yaml").write_text("\r\n".join(lines))
    with serve(DENSE, "--config", tmp_path / "flags.yaml", *ON_CPU, "--api_key=new") as server:
        http = httpx.Client(base_url=server.url, headers={"x-api-key": "new"})
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 1024), ("1.50", 1024)]
        assert http.get("/v1/models", headers={"x-api-key": "old"}).status_code == 401
        tokens = http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
        assert json.loads(http.post("/detokenize", json=tokens).json()["prompt"]) == [
            False,
            "false",
            2,
            0.5,
            None,
            {"a": "b"},
        ]
        assert "--enforce-eager has no effect" in server.log()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: ./missing\nport: 0", '"./missing" is neither'),
        ("model: m\nenable-lora: true", "--enable-lora is not supported"),
        ("model: m\napi-key: ''", "line 2: api-key is empty"),
        ("model: m\nport: 1: 2", "flags.yaml, line 2"),
        ("model: m\nconfig: other.yaml", "only once"),
        ("hf-overrides: &a {b: *a}", "nested too deeply"),
        ("--port 8000", "such as `port: 8000`"),
    ],
)
def test_a_mistake_in_a_config_file_gets_one_line(tmp_path, text, message):
    (tmp_path / "flags.yaml").write_text(text)
    assert message in refusal("serve", f"--config={tmp_path}/flags.yaml", *ON_CPU)
