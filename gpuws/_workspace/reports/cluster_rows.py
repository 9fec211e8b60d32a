"""Describing an array on a cluster, with a member for each worker."""

import dataclasses

from ..._entries.cluster import Cluster, Leftover, Share, Spread
from ..._units import format_list, format_size, printable
from .snapshot import ArrayInfo


def on_cluster(info: ArrayInfo, spread: Spread, cluster: Cluster | None) -> ArrayInfo:
    """`info` describes the entry as the object that it is here."""
    shares = None if cluster is None else cluster.shares(spread)
    return dataclasses.replace(
        info,
        shape=spread.shape,
        dtype=spread.dtype,
        kind=None,
        nbytes=sum(share.nbytes for share in shares or ()),
        location="waiting" if info.location == "waiting" else "cluster",
        rescued=info.rescued and info.location == "waiting",
        chunks=spread.chunks,
        missing_chunks=None if shares is None else spread.chunks - sum(share.chunks for share in shares),
        members=tuple(_worker_row(info, spread, share) for share in shares or ()),
    )


def leftover_row(leftover: Leftover, cluster: Cluster) -> ArrayInfo:
    blank = _blank(leftover.spread.id, leftover.name, leftover.spread)
    return on_cluster(dataclasses.replace(blank, dropped=True, holders=leftover.holders), leftover.spread, cluster)


def title(name: str, spread: Spread, cluster: Cluster | None) -> str:
    shares = cluster.shares(spread) if cluster else None
    places = format_list([f"{format_size(share.nbytes)} on worker {share.worker}" for share in shares or ()])
    return printable(f"{name} ({places or 'for a cluster'})")


def _worker_row(array: ArrayInfo, spread: Spread, share: Share) -> ArrayInfo:
    blank = _blank(f"{array.id}/{share.worker}", f"worker {share.worker}", spread)
    location = "waiting" if share.is_away else blank.location
    return dataclasses.replace(
        blank, shape=(share.chunks,), nbytes=share.nbytes, location=location, worker=share.worker
    )


def _blank(id_: str, name: str, spread: Spread) -> ArrayInfo:
    return ArrayInfo(
        id=id_,
        name=name,
        shape=spread.shape,
        dtype=spread.dtype,
        nbytes=0,
        address=None,
        location="cluster",
        kept=False,
        holders=(),
        rescued=False,
        dropped=False,
        parked=False,
        device=None,
        declaration=None,
        made_in=None,
        named_in=None,
        expires=None,
    )
