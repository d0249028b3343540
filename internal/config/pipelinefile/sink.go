package pipelinefile

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

var sinkType = sink.NewFormat(`[A-Za-z][A-Za-z0-9._-]{0,63}`,
	"one of "+strings.Join(builtin.Types(), ", ")+", or the name of a sink of your own")

// ownFields are the settings of a user's own sink.
var ownFields = []string{"options", "naming", "watermarks", "flushInterval"}

func (r *reader) completeSink(s *tideline.SinkConfig, source tideline.Source) {
	spelt := *s
	spelt.Type, _ = match(s.Type, builtin.Types())
	if err := builtin.RequireLinked(spelt.Type); err != nil {
		r.fail("sink.type", "%v", err)
		return
	}
	driver, builtIn := builtin.ByType(spelt.Type)
	if builtIn {
		s.Type = driver.Type
	}
	problems := sink.Problems{Fail: r.fail, Entry: entryField}
	if !problems.Required("sink.type", s.Type, sinkType) {
		return
	}
	r.completeDuration("sink.timeout", &s.Timeout, timeoutSpan)
	if r.given("sink.watermarks") {
		r.completeDuration("sink.watermarks", &s.Watermarks, watermarkSpan)
	}
	if r.given("sink.flushInterval") || driver.Buffers {
		r.completeDuration("sink.flushInterval", &s.FlushInterval, flushSpan)
	}
	if driver.Buffers { // its readers have no other way to know what is complete
		s.Watermarks = cmp.Or(s.Watermarks, s.FlushInterval)
	}
	if r.given("sink.maxStaleness") {
		r.completeDuration("sink.maxStaleness", &s.MaxStaleness, stalenessSpan)
	}
	if builtIn {
		r.checkFieldsApply(*s, driver.Fields, "")
		driver.Validate(problems, *s)
	} else if nearest, ok := Nearest(s.Type, builtin.Types()); ok {
		r.checkFieldsApply(*s, ownFields, fmt.Sprintf("; did you mean the type %q?", nearest))
	} else {
		r.checkFieldsApply(*s, ownFields, "; the built-in types are "+strings.Join(builtin.Types(), ", "))
	}
	r.checkRenames(s.Rename, source)
}

func (r *reader) checkFieldsApply(s tideline.SinkConfig, fields []string, advice string) {
	own := append([]string{"timeout"}, fields...)
	config := reflect.ValueOf(s)
	for i, name := range fieldNames(config.Type()) {
		if name != "type" && !config.Field(i).IsZero() && !slices.Contains(own, name) {
			r.fail("sink."+name, "does not apply to a sink of type %s, which takes %s%s",
				s.Type, strings.Join(own, ", "), advice)
		}
	}
}

func (r *reader) checkRenames(rename map[string]string, source tideline.Source) {
	delivered := schema.Select(source)
	takenBy := map[string]string{}
	for _, table := range slices.Sorted(maps.Keys(rename)) {
		field, target := entryField("sink.rename", table), strings.ToLower(rename[table])
		r.required(field, table, objectName)
		switch other, taken := takenBy[target]; {
		case target == "":
			r.fail(field, "the new name is missing")
		case !delivered.Table(table):
		case taken:
			r.fail(field, "tables %s and %s have the same new name, "+
				"so their rows would overwrite each other; rename or exclude one",
				entryField("", other), entryField("", table))
		default:
			takenBy[target] = table
		}
	}
}

// completeBuffering has a sink that gathers changes go in bulk. Any other way waits for each write to be stored.
func (r *reader) completeBuffering(p *tideline.Pipeline) {
	switch {
	case p.Sink.FlushInterval == 0:
	case p.Sequencing == tideline.SequencingAuto, p.Sequencing == tideline.SequencingExpress:
		p.Sequencing = tideline.SequencingExpress
	default:
		r.fail("sequencing", "%s waits for each write to be stored, and this sink stores once in sink.flushInterval; "+
			"leave sequencing out", p.Sequencing)
	}
}
