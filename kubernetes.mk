# Images, manifests and the tests on a cluster. docs/kubernetes.md describes the variables.
REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' runtime/octavo_runtime/__init__.py)
BASE ?= python:3.11-slim
IMAGES ?= api engine scaler worker-cuda
BUILDER ?= $(if $(shell docker info >/dev/null 2>&1 && echo up),docker,buildah)
BUILD = $(BUILDER) build $(if $(filter %buildah,$(BUILDER)),--layers) $(BUILD_FLAGS) --build-arg BASE='$(BASE)' \
	$(foreach name,PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS,$(if $($(name)),--build-arg $(name)))
E2E_PYTHON ?= $(BIN)/python

.PHONY: images push manifests e2e

images: $(addprefix image-,$(IMAGES))

image-worker-%:
	$(BUILD) --build-arg DEVICE=$* -f services/worker/Dockerfile -t '$(REGISTRY)/octavo-worker-$*:$(TAG)' .

image-%:
	$(BUILD) -f services/$*/Dockerfile -t '$(REGISTRY)/octavo-$*:$(TAG)' .

push:
	for image in $(IMAGES); do $(BUILDER) push '$(REGISTRY)'/octavo-$$image:'$(TAG)' || exit; done

manifests:
	k8s/render.sh --values k8s/values/cpu.yaml > k8s/octavo.yaml.new && mv k8s/octavo.yaml.new k8s/octavo.yaml

# Installs nothing, since a machine that reaches the cluster may reach nothing else.
e2e:
	E2E_REGISTRY='$(REGISTRY)' E2E_TAG='$(TAG)' $(E2E_PYTHON) -m pytest tests/e2e --confcutdir tests/e2e \
		--timeout 1800 -v -s $(ARGS)
