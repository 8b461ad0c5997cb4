"""Where the device code for each kind of configuration is. It goes by name, since importing it imports the DSL."""

from __future__ import annotations

from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.configs.scan import ScanConfig
from torch_native.ir.configs.select import SelectConfig

BODIES: dict[type, str] = {
    ReduceConfig: "torch_native.kernels.reduce.body:TileReduce",
    RowConfig: "torch_native.kernels.rows.body:TileRows",
    ScanConfig: "torch_native.kernels.scan.body:TileScan",
    SelectConfig: "torch_native.kernels.select.body:TileSelect",
    CopyConfig: "torch_native.kernels.copy.body:TileCopy",
}
