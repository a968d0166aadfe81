"""What a fast fabric asks of a launcher."""

from _blake2 import blake2b  # hashlib's own, without the OpenSSL that hashlib loads.
from collections.abc import Mapping

JOB_KEY = "OMPI_MCA_orte_precondition_transports"


def job_key(name: str, callers: Mapping[str, str]) -> dict[str, str]:
    """Omni-Path connects only ranks that have one key, and Open MPI 5 refuses it without any.

    Each node derives it from the job's name, which is a secret that the key must not give away.
    A caller's own key stands, unless it is that of a launcher around this one.
    """
    if JOB_KEY in callers and "PMIX_NAMESPACE" not in callers:
        return {}
    digest = int.from_bytes(blake2b(name.encode(), digest_size=16).digest())
    digits = f"{digest | 1 << 96 | 1 << 64 | 1 << 32 | 1:032x}"  # As mpirun's: no word of zero.
    return {JOB_KEY: f"{digits[:16]}-{digits[16:]}"}
