PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that are imported, once. Having pip compile them all takes about two minutes.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
SWEEP := LOCKSTEP_STRICT=1 LOCKSTEP_CACHE_MB=0 PYTHONPATH=tests $(BIN)/python -m
ON_GPU = PYTHONPATH=src:$$PYTHONPATH LOCKSTEP_CACHE_DIR=runs/cache $(or $(GPU_PYTHON),$(BIN)/python) -m
GPU_PARTS := gpu-tests gpu-bf16 gpu-pretrain gpu-fp16 gpu-finetune
GPU_OUT ?= runs/gpu
ON_TRITON := tests/fuse/test_fusion.py tests/fuse/test_random_programs.py \
	tests/program/test_differentiable.py::test_random_program \
	tests/program/test_runtime.py::test_threads_do_not_share_scratch_memory \
	tests/capture/test_later_backward.py tests/capture/test_decoding.py::test_a_step_is_compiled_for_all_lengths \
	tests/capture/test_sparse.py::test_optimizers_take_sparse_gradients tests/operators/test_recurrent.py::test_length_and_batch_vary \
	$(foreach each,special_values families layouts optimizer_kernels failures complex,tests/operators/test_$(each).py)

# Under the emulator a test can't start a second Python.
IS_ARM := $(filter aarch64 arm64,$(shell uname -m))
ARM_TESTS = OMP_WAIT_POLICY=passive $(if $(IS_ARM),$(BIN)/python,$(PYTHON) tests/sweeps/on_arm.py) -m pytest -p sweeps.arm
ON_ARM := tests/sweeps/arm.py tests/native tests/capture/test_guard_table.py tests/program/test_cores.py \
	$(foreach each,recurrent optimizer_kernels mixed_precision convolutions attention special_values rounding \
		families layouts failures,tests/operators/test_$(each).py) tests/kernels \
	--ignore=tests/kernels/test_arm.py --deselect=tests/program/test_cores.py::test_the_prediction_runs
AS_MACH_O := tests/sweeps/arm.py tests/native tests/operators/test_special_values.py::test_unary \
	tests/operators/test_recurrent.py::test_the_smallest_inputs

# These take 20 seconds or more each on a slow machine, so `make sweep-long` runs them and `make test` does not.
# Make splits the list at spaces, so no name may have one.
LONG := $(foreach each,3.12 3.13 3.14,'tests/capture/test_language.py::test_other_python[$(each)]') \
	$(foreach each,llama-120 resnet-40,'tests/test_varying_sizes.py::test_a_whole_step_compiles_a_few_times[$(each)]') \
	'tests/test_varying_sizes.py::test_a_compiled_model_has_a_backward_for_any_size[aten]' \
	'tests/capture/test_language.py::test_generated_programs_under_random_changes_of_state[17-False]' \
	'tests/capture/test_language.py::test_generated_programs_under_random_changes_of_state[0-True]' \
	tests/program/test_cores.py::test_the_prediction_runs \
	tests/operators/test_determinism.py::test_the_hash_seed_changes_nothing \
	tests/integrations/test_trl.py::test_grpo_compiles_its_generation_and_its_update \
	tests/operators/test_peak_memory.py::test_checkpointing_saves_the_memory_that_it_does_in_eager \
	tests/cache/test_processes.py::test_four_processes_start_on_an_empty_cache_and_a_fifth_compiles_nothing \
	tests/integrations/test_backends.py::test_inductor_trains_with_eagers_dropout_masks \
	tests/integrations/test_transformers.py::test_twenty_relus_take_less_memory_than_in_eager \
	'tests/operators/test_recurrent.py::test_packed_lengths_change_without_recompiling[True]' \
	$(addprefix tests/tools/run/test_scripts.py::,test_two_ranks test_trainers test_other_processes test_the_rules_for_libraries_apply_without_a_trainer) \
	'tests/integrations/test_trl.py::test_one_graph_over_epochs_with_accumulation[DPO]' \
	tests/integrations/test_sentence_transformers.py::test_generated_code \
	tests/gpu/test_processes.py::test_lockstep_run_compiles_a_script_for_cuda \
	tests/ranks/test_converge.py::test_two_ranks_reach_one_verdict_and_write_one_report \
	tests/tools/test_bench.py::test_figures_are_recorded_and_then_each_planted_fault_is_caught

.PHONY: demo test gate sweep-long sweep-operators sweep-models sweep-large sweep-triton sweep-versions sweep-arm gpu $(GPU_PARTS)

demo: .venv/demo-installed
	$(BIN)/lockstep converge --steps 300 --out runs/demo

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_WAIT_POLICY=passive $(BIN)/pytest -rs -n 2 --dist worksteal $(addprefix --deselect=,$(LONG))

sweep-long: .venv/test-installed
	OMP_WAIT_POLICY=passive LOCKSTEP_TEST_PROGRAMS=120 $(BIN)/pytest -rs -n 2 --dist worksteal $(LONG) tests/fuse/test_random_programs.py

gate: .venv/test-installed
	$(BIN)/lockstep bench small huggingface benchmarks/fields.py --only small_mlp,llama,ppo,gcn,vae \
		--backend fuse --rounds 2 --expected .ci/expected.csv --out runs/gate $(GATE_FLAGS)

sweep-operators: .venv/test-installed
	$(SWEEP) sweeps.samples $(SWEEP_FLAGS)

sweep-models: .venv/test-installed
	$(SWEEP) sweeps.models $(SWEEP_FLAGS)

sweep-large: .venv/test-installed
	$(BIN)/pytest tests/sweeps/large.py

sweep-versions: | $(BIN)/python
	$(BIN)/python -m pip install uv
	OMP_WAIT_POLICY=passive PYTHONPATH=src:tests $(BIN)/python -m sweeps.versions -rs -n 2 --dist worksteal \
		$(addprefix --deselect=,$(LONG)) $(SWEEP_FLAGS)

sweep-triton: .venv/test-installed
	PYTHONPATH=tests $(BIN)/pytest -p gpu.fake_cuda -m gpu tests/gpu
	PYTHONPATH=tests $(BIN)/pytest -p gpu.on_triton $(ON_TRITON) $(SWEEP_FLAGS)

sweep-arm: $(if $(IS_ARM),.venv/test-installed)
	$(ARM_TESTS) --mach-o $(AS_MACH_O) $(SWEEP_FLAGS)
	$(ARM_TESTS) $(if $(IS_ARM),,--cases 2) $(ON_ARM) $(SWEEP_FLAGS)

gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

$(GPU_PARTS): $(if $(GPU_PYTHON),,.venv/test-installed)

gpu-tests:
	$(ON_GPU) pytest tests/gpu -m gpu -rs -n 4 --dist worksteal --junit-xml $(GPU_OUT)/tests.xml

gpu-pretrain gpu-finetune: gpu-%:
	$(ON_GPU) lockstep bench benchmarks/bert_base.py:$* --device cuda --amp bf16 --out $(GPU_OUT)/$* \
		--backend tuned --backend reduce-overhead --backend fuse

gpu-bf16 gpu-fp16: gpu-%:
	$(ON_GPU) lockstep converge --device cuda --amp $* --out $(GPU_OUT)/$*

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[transformers,plots]"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[transformers,timm,plots,dev]"
	touch $@
