"""Reads which of a config's layers slide, and which do not rotate."""

from dataclasses import replace

from torchchat.models.config import ModelConfig
from torchchat.models.sources.families import Family
from torchchat.models.sources.hub_config.settings import Settings


def with_layer_kinds(config: ModelConfig, settings: Settings, family: Family) -> ModelConfig:
    config = replace(config, unrotated_layers=_unrotated(settings, config.layers))
    has_window = "sliding_window" in settings and settings.switch("use_sliding_window", True)
    if "layer_types" in settings:
        sliding = settings.layers_marked("layer_types", config.layers, "sliding_attention", "full_attention")
        if sliding and not has_window:
            raise settings.unsupported("layer_types", "Sliding layers need a sliding_window that is in use.")
    else:
        sliding = _sliding(settings, family, config) if has_window else ()
    if not sliding:
        return replace(config, sliding_rope_base=None)
    window = settings.count("sliding_window")
    if window >= config.context_length and config.sliding_rope_base is None:  # It hides nothing.
        return config
    return replace(config, sliding_window=window, sliding_layers=sliding)


def _unrotated(settings: Settings, layers: int) -> tuple[int, ...]:
    if "no_rope_layers" in settings:  # Despite the name, 1 marks a layer that rotates.
        return settings.layers_marked("no_rope_layers", layers, 0, 1)
    if "no_rope_layer_interval" in settings:
        interval = settings.count("no_rope_layer_interval")
        return tuple(range(interval - 1, layers, interval))
    return ()


def _sliding(settings: Settings, family: Family, config: ModelConfig) -> tuple[int, ...]:
    match family.sliding:
        case "all":
            return tuple(range(config.layers))
        case "last":
            return tuple(range(settings.count("max_window_layers", least=0), config.layers))
        case "pattern":
            period = settings.count("sliding_window_pattern")
            return tuple(layer for layer in range(config.layers) if (layer + 1) % period)
        case "unrotated":
            return config.unrotated_layers
