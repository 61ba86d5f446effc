# From the repository's root: docker buildx bake -f compose/docker-bake.hcl [TARGET...]
# See docs/operations/build-images.md.

# With no host in its name, an image would be pushed to Docker Hub, or pulled from there.
variable "REGISTRY" { default = "localhost" }
# `make images` and `make local-images` add the commit to it.
variable "VERSION" { default = "0.1.0" }
variable "TAG" { default = replace(VERSION, "+", "-") }
# A second tag. `make local-images` gives the one that compose.yaml runs.
variable "ALIAS" { default = "" }
# Such as 70,80,90. By default, all of each image's CUDA version.
variable "ARCHITECTURES" { default = "" }
# Of server and worker-cpu. By default, the builder's own.
variable "PLATFORMS" { default = "" }
# A mirror of PyTorch's cu126 index.
variable "TORCH_INDEX" { default = "" }

variable "BASE_IMAGE" { default = "scratch" }
variable "TEAM_NAME" { default = "team" }
variable "TEAM_BUILD" { default = "cuda12" }

# Tests hold this to TOOLKITS in core/gpuyard_core/placement/cuda.py.
toolkits = {
  cuda11 = { driver = 450, architectures = [35, 37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90] }
  cuda12 = { driver = 525, architectures = [50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121] }
  cuda13 = { driver = 580, architectures = [75, 80, 86, 89, 90, 100, 103, 120, 121] }
}

function "architectures" {
  params = [build]
  result = ARCHITECTURES != "" ? ARCHITECTURES : join(",", toolkits[build].architectures)
}

# CUDA 12 runs on more drivers than 13, and on every card but Kepler.
function "toolkit_for" {
  params = [architecture]
  result = contains(toolkits.cuda12.architectures, architecture) ? "cuda12" : "cuda11"
}

function "tags" {
  params = [name]
  result = [for tag in compact([TAG, ALIAS]) : "${trimsuffix(REGISTRY, "/")}/gpuyard-${name}:${tag}"]
}

group "default" {
  targets = ["cpu", "cuda", "torch"]
}

target "_common" {
  context    = "."
  dockerfile = "compose/Dockerfile"
  args       = { GPUYARD_BUILD_VERSION = VERSION }
  labels     = { "org.opencontainers.image.version" = VERSION }
}

target "redis" {
  context    = "."
  dockerfile = "compose/Dockerfile"
  target     = "redis"
  tags       = tags("redis")
}

target "cpu" {
  matrix    = { stage = ["server", "worker-cpu"] }
  name      = stage
  inherits  = ["_common"]
  target    = stage
  tags      = tags(stage)
  platforms = compact(split(",", PLATFORMS))
}

target "cuda" {
  matrix    = { build = keys(toolkits) }
  name      = "worker-${build}"
  inherits  = ["_common"]
  target    = "worker-cuda"
  tags      = tags("worker-${build}")
  platforms = ["linux/amd64"]
  args      = { BUILD = build, ARCHITECTURES = architectures(build) }
  labels    = { "gpuyard.driver" = toolkits[build].driver }
}

target "torch" {
  matrix   = { build = ["cuda12", "cuda13"] }
  name     = "worker-${build}-torch"
  inherits = ["worker-${build}"]
  target   = "worker-cuda-torch"
  tags     = tags("worker-${build}-torch")
  args     = { TORCH_INDEX = build == "cuda12" ? TORCH_INDEX : "" }
}

target "single" {
  matrix   = { sm = distinct(flatten([for toolkit in toolkits : toolkit.architectures])) }
  name     = "worker-sm${sm}"
  inherits = ["worker-${toolkit_for(sm)}"]
  tags     = tags("worker-sm${sm}")
  # 12.1 is the GB10, which comes only beside an Arm processor.
  platforms = [sm == 121 ? "linux/arm64" : "linux/amd64"]
  args      = { ARCHITECTURES = sm }
}

target "team" {
  inherits = ["_common"]
  target   = "team"
  tags     = tags(TEAM_NAME)
  args = {
    BASE_IMAGE    = BASE_IMAGE
    BUILD         = TEAM_BUILD
    ARCHITECTURES = TEAM_BUILD == "cpu" ? "" : architectures(TEAM_BUILD)
  }
}
