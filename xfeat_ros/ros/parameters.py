"""Declares `NodeConfig` as ROS parameters, and applies changes to it."""

from collections.abc import Callable
from dataclasses import Field, fields, replace
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter

from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.utils.errors import USER_FACING_ERRORS, InputError, format_error


def declare_config(node: Node) -> NodeConfig:
    """Declare each field of `NodeConfig` as a parameter of `node`, and return their initial values."""
    try:
        values = {
            field.name: node.declare_parameter(field.name, field.default, _build_descriptor(field)).value
            for field in fields(NodeConfig)
        }
    except ParameterException as error:
        raise InputError(str(error)) from None
    return NodeConfig(**values)


def register_config_callback(node: Node, config: NodeConfig, apply_config: Callable[[NodeConfig], None]) -> None:
    """Call `apply_config` with each changed config. If it raises one of `USER_FACING_ERRORS`, reject the change."""
    names = {field.name for field in fields(NodeConfig)}

    def on_set_parameters(parameters: list[Parameter]) -> SetParametersResult:
        nonlocal config
        new_values = {parameter.name: parameter.value for parameter in parameters if parameter.name in names}
        try:
            new_config = replace(config, **new_values)
            if new_config.autostart != config.autostart:
                raise InputError("autostart is read only at start-up; request a lifecycle transition instead")
            if (new_config.map_mode, new_config.map_file) != (config.map_mode, config.map_file):
                raise InputError("map_mode and map_file are read only at start-up")
            if new_config != config:
                apply_config(new_config)
        except USER_FACING_ERRORS as error:
            return SetParametersResult(successful=False, reason=format_error(error))
        config = new_config
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(on_set_parameters)


def _build_descriptor(setting: Field[Any]) -> ParameterDescriptor:
    limits = setting.metadata["limits"]
    choices = setting.metadata["choices"]
    # Types are checked by NodeConfig, which accepts 3 for 3.0 and true for "true", as both are common in YAML.
    descriptor = ParameterDescriptor(description=setting.metadata["description"], dynamic_typing=True)
    if choices:
        descriptor.additional_constraints = f"One of: {', '.join(choices)}"
    elif limits and isinstance(setting.default, int):
        descriptor.integer_range = [IntegerRange(from_value=limits[0], to_value=limits[1], step=1)]
    elif limits:
        descriptor.floating_point_range = [FloatingPointRange(from_value=limits[0], to_value=limits[1])]
    return descriptor
