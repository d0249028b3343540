package preflight

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/naming"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
)

// Sinks opens the sinks that a worker knows.
type Sinks struct {
	FileRoot string
	Temporal temporal.Connection
	// Own are a user's sinks, by type.
	Own map[string]tideline.OpenSink
}

// Open opens a pipeline's sink.
func (s Sinks) Open(
	ctx context.Context, pipeline string, settings tideline.Pipeline, source sink.Source, hooks sink.Hooks,
) (tideline.Sink, error) {
	config := settings.Sink
	config.Rename = replica.Rename(config.Rename).Delivered(settings.Source)
	env := sink.Env{
		Pipeline: pipeline, FileRoot: s.FileRoot, Source: source, Hooks: hooks,
		Transactional: settings.Sequencing == tideline.SequencingTransaction,
		CutsColumns:   len(settings.Source.Columns) > 0,
	}
	if open, ok := s.Own[config.Type]; ok {
		return naming.Open(ctx, env,
			settings.Sink, func(ctx context.Context, _ sink.Env, config tideline.SinkConfig) (tideline.Sink, error) {
				return openOwn(ctx, open, pipeline, config)
			})
	}
	driver, ok := builtin.ByType(config.Type)
	if !ok {
		known := append(builtin.Types(), slices.Sorted(maps.Keys(s.Own))...)
		return nil, sink.NeedsOperator(nil, "sink.type: unknown sink %q%s (known: %s)",
			config.Type, suggest(config.Type, known), strings.Join(known, ", "))
	}
	if err := driver.Keeps(settings.Sequencing); err != nil {
		return nil, err
	}
	return builtin.Open(ctx, env, s.Temporal, config)
}

func openOwn(
	ctx context.Context, open tideline.OpenSink, pipeline string, config tideline.SinkConfig,
) (tideline.Sink, error) {
	opened, err := open(ctx, pipeline, config)
	if _, takesWatermarks := opened.(tideline.WatermarkSink); err != nil || takesWatermarks || config.Watermarks == 0 {
		return opened, err
	}
	if closer, ok := opened.(io.Closer); ok {
		defer closer.Close()
	}
	return nil, sink.NeedsOperator(nil, "sink.watermarks: the sink %q has no method WriteWatermark; "+
		"implement tideline.WatermarkSink, or remove the setting", config.Type)
}

// Misspelt returns a clause that says which built-in sink an unknown type may
// be meant for, or "" if there is none.
func Misspelt(sinkType string) string {
	return suggest(sinkType, builtin.Types())
}

// Check opens a sink, tests it if it can be tested, and closes it.
func (s Sinks) Check(ctx context.Context, pipeline string, settings tideline.Pipeline, source sink.Source) error {
	opened, err := s.Open(ctx, pipeline, settings, source, sink.Hooks{})
	if err != nil {
		return err
	}
	if closer, ok := opened.(io.Closer); ok {
		defer closer.Close()
	}
	if checker, ok := opened.(sink.Checker); ok {
		return checker.Check(ctx)
	}
	return nil
}

func suggest(name string, candidates []string) string {
	if nearest, ok := pipelinefile.Nearest(name, candidates); ok {
		return fmt.Sprintf("; did you mean %q?", nearest)
	}
	return ""
}
