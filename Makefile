# Every target installs what it needs. For another interpreter:
#     make test PYTHON=python3.14 VENV=.venv3.14
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 3
# pytest drops a folder that lies in another on its command line, so `slow` cannot just be named.
WITH_SLOW := -o norecursedirs='.* hosts install models page recipes'

# Each module that has a .pxd file is compiled, as Yatta is installed.
DECLARATIONS := $(shell find src -name '*.pxd')
CYTHON := $(wildcard $(DECLARATIONS:.pxd=.pyx))
COMPILED := $(DECLARATIONS) $(CYTHON) $(wildcard $(DECLARATIONS:.pxd=.py) src/yatta/*/*.h)

# Without cached bytecode, every fork server would compile Yatta again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow test-portable test-hosts test-jobs test-models test-page test-ray
.PHONY: test-oldest test-recipes test-uvicorn lint format demo demo-models faults soak fuzz
.PHONY: test-arm test-core test-install test-sanitized wheel
.PHONY: bench bench-jobs bench-models bench-overload bench-ray

test: $(VENV)/.has-dev
	$(PYTEST)

# The runtime's tests again, over the fallbacks for systems other than Linux.
test-portable: $(VENV)/.has-dev
	_YATTA_PORTABLE=1 $(PYTEST) tests/runtime tests/behaviour

# Tests that start many programs, or wait for real time to pass.
test-slow: $(VENV)/.has-dev
	$(PYTEST) $(addprefix tests/,slow runtime/slow serving/slow observability/slow chaos/slow)

# The compiled code and what calls promise, with few dependencies: for a new interpreter.
test-core: $(VENV)/.has-test-core
	$(PYTEST) $(ARGS) tests/core tests/simulation tests/wire tests/behaviour/test_many_calls.py \
		tests/runtime/test_fault_matrix.py

# A copy of the source in build/, compiled with other flags.
define compile_copy
	mkdir -p build/$@
	rm -rf build/$@/src
	cp -R src hatch_build.py build/$@
	cd build/$@ && $(1) $(abspath $(BIN))/python -c 'import hatch_build; hatch_build.compile_all()'
endef

# Tests crash workers on purpose, so those signals are left alone. Any finding is written to a file,
# since a test could take it for one of its own crashes. Needs GCC.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -O1 -g1
FINDINGS := $(abspath build/test-sanitized/finding)
SANITIZED := PYTHONMALLOC=malloc UBSAN_OPTIONS=log_path=$(FINDINGS):print_stacktrace=1 \
	ASAN_OPTIONS=log_path=$(FINDINGS):detect_leaks=0:handle_segv=0:handle_sigbus=0:allocator_may_return_null=1

test-sanitized: $(VENV)/.has-dev
	$(call compile_copy,CC=gcc CFLAGS="$(SANITIZERS)")
	rm -f $(FINDINGS).*
	$(SANITIZED) LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
		PYTHONPATH=$(abspath build/$@/src) $(PYTEST) -m 'not measures_memory' $(ARGS) \
		tests/core tests/simulation tests/wire tests/runtime tests/behaviour
	! grep -s -A 20 -E 'ERROR|runtime error' $(FINDINGS).* | grep .

# The ring's protocol, compiled for aarch64. Needs qemu-aarch64-static.
test-arm: $(VENV)/.has-test-ring
	@mkdir -p build
	$(BIN)/python -m ziglang cc -target aarch64-linux-musl -O2 -Isrc tests/wire/ring_stress.c -o build/ring-arm
	qemu-aarch64-static build/ring-arm

# From a clone, a git URL, an sdist and a wheel, with and without a compiler. Needs a package index.
test-install: $(VENV)/.has-dev wheel
	$(PYTEST) tests/install

# For this interpreter and processor, and any Linux with glibc 2.17 or later. It is left in dist/.
wheel: $(VENV)/.has-wheel
	rm -rf build/wheel
	CC="$(abspath $(BIN))/python -m ziglang cc -target $$(uname -m)-linux-gnu.2.17" \
		$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# Jobs on both stores, with faults. Needs PostgreSQL's and PgBouncer's programs.
test-jobs: $(VENV)/.has-dev
	$(BIN)/python tests/jobs/postgres.py $(PYTEST) $(WITH_SLOW) tests/jobs $(ARGS)

# Inside uWSGI, which is compiled as it is installed, and inside a PyInstaller bundle.
test-hosts: $(VENV)/.has-hosts
	$(BIN)/python -m pytest -q tests/hosts

# With PyTorch, and with the real models of examples/models, which are downloaded.
test-models: $(VENV)/.has-models
	$(BIN)/python -m pytest -q tests/models

# The code of the frameworks' guides, in Gunicorn, Django, Flask, a Jupyter kernel and scikit-learn.
test-recipes: $(VENV)/.has-recipes
	$(BIN)/python -m pytest -q tests/recipes

# Ray contacts outside addresses by default, so it runs only where there is nothing but loopback.
test-ray: $(VENV)/.has-test-ray
	$(BIN)/python tests/cluster/isolate.py -m pytest -q tests/cluster tests/behaviour $(ARGS)

# Tests on other versions than those in constraints.txt. Each set of versions has a venv of its
# own, which finds everything else in the main one.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
define install_over_main
	$(BIN)/python -m venv --clear --without-pip build/$@
	$(BIN)/python -m pip --python build/$@/bin/python install --quiet $(1)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$(build/$@/bin/python $(SITE_PACKAGES))/main.pth"
endef

# A little of each dependency, at the lowest version that pyproject.toml allows. OpenTelemetry's SDK
# is installed too, because it must match its API. Needs PostgreSQL's programs.
OLDEST_TESTS := \
	behaviour/test_by_value.py \
	jobs/serving/test_cli.py::test_it_lists_shows_cancels_and_retries \
	jobs/test_schedules.py \
	observability/slow/test_admin.py::test_the_port_only_reads_and_only_for_loopback_names \
	observability/test_metrics.py \
	observability/test_traces.py \
	runtime/slow/test_joblib.py::test_arrays_cross_as_on_loky \
	serving/slow/test_cluster.py::test_reload_sees_an_edit_that_bytecode_would_hide \
	serving/test_drain.py::test_a_websocket_is_told_of_the_restart \
	serving/test_frameworks.py::test_failures_become_statuses_that_reveal_nothing[starlette]

test-oldest: $(VENV)/.has-dev
	$(call install_over_main,$$($(BIN)/python tests/oldest.py) opentelemetry-sdk)
	build/$@/bin/python tests/jobs/postgres.py -m pytest -q -n 3 $(addprefix tests/,$(OLDEST_TESTS))

# The server on the oldest uvicorn that is supported, and on the newest that exists.
UVICORN_oldest = $$($(BIN)/python tests/oldest.py uvicorn)
UVICORN_newest := uvicorn
UVICORN_TESTS := $(addprefix tests/serving/,test_drain.py test_limits.py slow/test_settings.py slow/test_slow_clients.py slow/test_startup.py)

test-uvicorn: test-uvicorn-oldest test-uvicorn-newest

test-uvicorn-%: $(VENV)/.has-dev
	$(call install_over_main,--no-deps $(UVICORN_$*))
	build/$@/bin/python -m uvicorn --version
	build/$@/bin/python -m pytest -q -n 3 $(UVICORN_TESTS)

bench-ray: $(VENV)/.has-test-ray
	@$(BIN)/python tests/cluster/isolate.py -m benchmarks.on_ray

# Needs `chromium` and `firefox` on PATH, or their paths in CHROMIUM and FIREFOX.
test-page: $(VENV)/.has-page
	$(BIN)/python tests/jobs/postgres.py -m pytest -q tests/page $(ARGS)

# The long checks, at full size. Needs PostgreSQL's programs.
# For one of them: make soak ARGS=tests/simulation
soak: $(VENV)/.has-dev
	YATTA_SOAK=1 $(BIN)/python tests/jobs/postgres.py -m pytest -q -s $(WITH_SLOW) -k soak $(ARGS)

# An input that fails is saved in build/. For a longer run: make fuzz ARGS=-max_total_time=3600
# Needs Clang, so that the fuzzer can follow the compiled code.
FUZZER = $$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so

fuzz: $(VENV)/.has-fuzz
	$(call compile_copy,CC=clang CFLAGS="-fsanitize=address -fsanitize=fuzzer-no-link -O1 -g1")
	for target in plain frames migrations; do \
		LD_PRELOAD=$(FUZZER) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=build/$@/src:tests \
			$(BIN)/python -m fuzz $$target -max_total_time=120 -max_len=256 \
			-artifact_prefix=build/ -print_final_stats=1 $(ARGS) || exit; \
	done

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples/ingest/*.py
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(DECLARATIONS) $(CYTHON)
	$(BIN)/python -m mypy.stubtest --concise --allowlist tests/stubtest_allowlist.txt \
		$(subst /,.,$(CYTHON:src/%.pyx=%))

format: $(VENV)/.has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# make demo FOLDER=path/to/files
demo: $(VENV)/.has-demo
	@$(BIN)/python examples/demo/demo.py $(if $(FOLDER),"$$FOLDER")
	@$(BIN)/python examples/demo/service.py
	@$(BIN)/python examples/demo/durable.py
	@$(BIN)/python examples/demo/ingesting.py

demo-models: $(VENV)/.has-demo-models
	cd examples/models && $(abspath $(BIN))/yatta serve app:app --max-body-bytes 65536 $(ARGS)

# make bench ARGS="burst --pools yatta --rounds 5"
bench: $(VENV)/.has-bench
	@$(BIN)/python -m benchmarks $(ARGS)

bench-overload: $(VENV)/.has-bench
	@$(BIN)/python -m benchmarks.overload $(ARGS)

# Needs PostgreSQL's programs.
bench-jobs: $(VENV)/.has-bench-jobs
	@$(BIN)/python tests/jobs/postgres.py $(BIN)/python -m benchmarks.jobs $(ARGS)

# Needs `wrk` on PATH.
bench-models: $(VENV)/.has-bench-models
	@$(BIN)/python -m benchmarks.models $(ARGS)

faults: $(VENV)/.has-bench
	@$(BIN)/python -m benchmarks.faults $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The pip that comes with Python may be older than 25.1, which brought `--group`.
$(VENV)/.has-pip: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pip
	@touch $@

$(VENV)/.has-yatta: $(COMPILED) hatch_build.py pyproject.toml $(VENV)/.has-pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--build-constraint constraints.txt --editable .
	@touch $@

# One stamp for each dependency group, so that the demo does not wait for the test tools.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/.has-yatta
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --group $*
	@touch $@
