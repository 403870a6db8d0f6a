# Needs Rust, Python 3.10+ and make. Everything else goes into .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
BUNDLE := dist/offramp-gpu-bundle
# The environment in which the bundle is tested and rehearsed.
STACK := $(VENV)
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(abspath $(BIN)/python)

# The binding has no tests of its own.
CARGO_TEST := cargo test --workspace --exclude offramp-python --locked
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal

ON_CARD := PYTHON=$(PYO3_PYTHON) gpu/double/on-card
IN_MINIATURE := $(ON_CARD) --mib 192 $(BIN)/python
# The card's kernels compute on the heap, where glibc would keep what they free.
FREEING := MALLOC_MMAP_THRESHOLD_=1048576
TRUE_SIZE := $(FREEING) $(ON_CARD) --mib 12288 $(BIN)/python benches/true_size.py

.PHONY: build rust-tests demo demo-card test test-long oldest test-oldest test-private-names lint wheel test-install test-avx512 test-neon bench bench-card gpu-bundle unpacked-bundle test-bundle rehearse-bundle

$(VENV)/.ready: GROUP := dev
$(OLDEST)/.ready: GROUP := oldest
$(VENV)/.ready $(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'pip>=25.1'
	$(@D)/bin/pip install --quiet --group $(GROUP)
	touch $@

build: $(VENV)/.ready
	$(BIN)/maturin develop --release --locked --quiet >/dev/null

rust-tests:
	$(CARGO_TEST) --no-run

demo: build
	$(BIN)/python examples/finetune.py --config configs/nvme.json

demo-card: build
	$(BIN)/python examples/demo_card.py

test: build rust-tests
	$(CARGO_TEST)
	$(BIN)/pytest $(SIDE_BY_SIDE)

# The oldest PyTorch, Transformers and Accelerate that are supported, with the wheel.
oldest: $(OLDEST)/.ready wheel
	$(OLDEST)/bin/pip install --quiet --no-deps --force-reinstall dist/offramp-*.whl

test-oldest: oldest
	$(OLDEST)/bin/pytest $(SIDE_BY_SIDE) $(ONLY)

# The part of that which .ci/run takes.
test-private-names: oldest
	rm -rf target/coverage
	$(OLDEST)/bin/coverage run -m pytest $(SIDE_BY_SIDE) @tests/private_names.txt
	$(OLDEST)/bin/coverage combine --quiet
	$(OLDEST)/bin/python tests/private_names.py

test-long: build test-bundle
	OFFRAMP_SCHEDULES=10000 cargo test --locked -p offramp --lib fault_schedule -- --nocapture
	OFFRAMP_LONG=1 $(BIN)/pytest -s -k 'killed or several_ranks or left_with_a_write'
	OFFRAMP_LONG=1 $(BIN)/pytest tests/card/test_card.py tests/engine/test_manual.py
	OFFRAMP_LONG=1 $(BIN)/offramp run --num_gpus=1 --no_local_rank --module pytest \
		-o tmp_path_retention_policy=none tests/as_deepspeed/under_run_architectures.py
	OFFRAMP_LONG=1 $(BIN)/pytest tests/turns/test_turns_architectures.py
	OFFRAMP_LONG=1 $(BIN)/pytest -k 'sequences or unwatched'

lint: $(VENV)/.ready
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

wheel: $(VENV)/.ready
	rm -f dist/offramp-*.whl
	$(BIN)/maturin build --release --locked --quiet --out dist

test-install: wheel
	tests/install.sh $(PYO3_PYTHON) dist/offramp-*.whl

test-avx512:
	simd/emulate/avx512.sh

test-neon:
	simd/emulate/neon.sh

# Every figure in docs/performance.md but the real card's. The peers need `pip install '.[bench]'`.
bench: build
	$(IN_MINIATURE) benches/yardstick.py --steps 1
	$(IN_MINIATURE) benches/yardstick.py --steps 1 --auto 8b
	$(IN_MINIATURE) benches/busy.py ram-12 ram-24
	$(BIN)/python benches/blocks.py --rounds 45
	$(TRUE_SIZE)
	$(IN_MINIATURE) benches/longest.py
	$(IN_MINIATURE) benches/activations.py
	$(FREEING) $(IN_MINIATURE) benches/planner.py llama:512 qwen3:512 gpt2:512 qlora:512 experts:512 flux
	$(BIN)/offramp bench --json | tee target/bench.json
	$(BIN)/python benches/chart.py docs/performance.svg <target/bench.json
	$(BIN)/python benches/journal.py
	$(BIN)/python benches/moments.py --steps 100
	$(BIN)/python benches/overlap.py
	$(BIN)/python benches/landing.py
	$(BIN)/python benches/drives.py
	$(BIN)/python benches/compiled.py
	$(BIN)/python benches/service.py
	$(ON_CARD) $(BIN)/python benches/loading.py

bench-card: build
	$(TRUE_SIZE)

gpu-bundle: wheel
	benches/gpu/pack.sh dist/offramp-*.whl $(BUNDLE).tar.gz

unpacked-bundle: gpu-bundle $(STACK)/.ready
	rm -rf $(BUNDLE)
	tar -xzf $(BUNDLE).tar.gz -C dist

test-bundle: unpacked-bundle
	PYTHON=$(abspath $(STACK))/bin/python $(BUNDLE)/run.sh --smoke --out dist/smoke $(PARTS)

rehearse-bundle: unpacked-bundle
	PYTHON=$(abspath $(STACK))/bin/python \
		gpu/double/on-card $(BUNDLE)/run.sh --out dist/rehearsal $(PARTS)
