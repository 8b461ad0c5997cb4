"""Where the device code for each kind of configuration is. It goes by name, since importing it imports the DSL."""

from __future__ import annotations

from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.configs.scan import ScanConfig
from torch_native.ir.configs.segments import SegmentConfig
from torch_native.ir.configs.select import SelectConfig
from torch_native.ir.configs.sort import SortConfig
from torch_native.ir.configs.window import WindowConfig

BODIES: dict[type, str] = {
    ReduceConfig: "torch_native.kernels.reduce.body:TileReduce",
    RowConfig: "torch_native.kernels.rows.body:TileRows",
    ScanConfig: "torch_native.kernels.scan.body:TileScan",
    SelectConfig: "torch_native.kernels.select.body:TileSelect",
    SegmentConfig: "torch_native.kernels.segments.body:TileSegments",
    SortConfig: "torch_native.kernels.sort.body:TileSort",
    WindowConfig: "torch_native.kernels.window.body:TileWindow",
    CopyConfig: "torch_native.kernels.copy.body:TileCopy",
}
