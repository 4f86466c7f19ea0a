"""A rough decoding speed: each token reads its weights once, from wherever they are."""

from snugfit.spec.plan import Plan

BLOCK_SECONDS = 0.0004  # Python overhead
PORTABLE_WEIGHTS_PER_SECOND = 1e9  # unpacked by the torch path on the host


def tokens_per_second(plan: Plan) -> float:
    """For each sequence. Computing, copying and reading overlap, so the slowest counts."""
    anatomy, hardware, offloaded = plan.anatomy, plan.hardware, plan.offloaded
    devices = {device.name: device for device in hardware.accelerators}
    device_of = {name: devices[stage.name] for stage in plan.stages for name in stage.params}
    compute, link, disk = BLOCK_SECONDS * len(anatomy.units), 0.0, 0.0
    for param in anatomy.matrices:
        touched, device = anatomy.bytes_per_token(param), device_of.get(param.name)
        if param.scheme and not device and not hardware.native_kernel:
            compute += param.count * touched / param.nbytes / PORTABLE_WEIGHTS_PER_SECOND
        compute += touched / (device or hardware).memory_bytes_per_second
        if device and param.name in offloaded:
            link += touched / device.link_bytes_per_second
        if param.name in plan.streamed:
            disk += touched / hardware.disk_bytes_per_second
    return 1 / max(compute, link, disk)
