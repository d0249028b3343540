package pipelinefile

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
)

const day = 24 * time.Hour

var (
	// quantity is a number and its unit, at the start of lower-case text.
	quantity = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20}) ?(\pL*) ?`)

	durationUnits = units(map[string]time.Duration{
		"ns":                          time.Nanosecond,
		"us µs μs":                    time.Microsecond,
		"ms millisecond milliseconds": time.Millisecond,
		"s sec secs second seconds":   time.Second,
		"m min mins minute minutes":   time.Minute,
		"h hr hrs hour hours":         time.Hour,
		"d day days":                  day,
		"w week weeks":                7 * day,
	})
	sizeUnits = map[string]int64{
		"": 1, "b": 1,
		"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
		"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
		"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40,
	}

	timestamp = regexp.MustCompile(`^(\d{4}-\d\d-\d\d)(?:[t ](\d\d?:\d\d)(:\d\d(?:[.,]\d{1,9})?)?)? ?(.*)$`)
	// offset takes the zone's name that Go and `date` print after the number.
	offset = regexp.MustCompile(`^(?:utc|gmt)?([+-])([01]\d|2[0-3])(?::?([0-5]\d))?(?: [a-z]{3,5})?$`)

	errMoment = errors.New(`want a time such as 2026-12-01T00:00:00Z, "now", or a span such as "1h ago"`)
)

func units(spellings map[string]time.Duration) map[string]time.Duration {
	byName := map[string]time.Duration{}
	for names, unit := range spellings {
		for name := range strings.FieldsSeq(names) {
			byName[name] = unit
		}
	}
	return byName
}

// plain returns text in lower case, with single spaces between its words.
func plain(text string) string { return strings.Join(strings.Fields(strings.ToLower(trim(text))), " ") }

// ParseMoment reads a timestamp with its zone, "now", or a span such as
// "2 days ago".
func ParseMoment(text string) (tideline.Moment, error) {
	text = plain(text)
	if text == "now" {
		return tideline.Moment{Relative: true}, nil
	}
	if span, ok := strings.CutSuffix(text, " ago"); ok {
		ago, err := parseDuration(span)
		if err != nil {
			return tideline.Moment{}, err
		}
		return tideline.Moment{Relative: true, Ago: time.Duration(ago)}, nil
	}
	at, err := parseTimestamp(text)
	return tideline.Moment{Time: at}, err
}

func parseTimestamp(text string) (time.Time, error) {
	parts := timestamp.FindStringSubmatch(text)
	if parts == nil {
		return time.Time{}, errMoment
	}
	local, zone := parts[1]+"T"+cmp.Or(parts[2], "00:00")+cmp.Or(parts[3], ":00"), parts[4]
	switch numeric := offset.FindStringSubmatch(zone); {
	case zone == "":
		return time.Time{}, fmt.Errorf("the time has no time zone; write %sZ for UTC, or add an offset such as +01:00",
			local)
	case zone == "z", zone == "utc", zone == "gmt":
		zone = "Z"
	case numeric != nil && parts[2] != "":
		zone = numeric[1] + numeric[2] + ":" + cmp.Or(numeric[3], "00")
	default:
		return time.Time{}, errors.New(
			"want a 24-hour time that ends in Z, UTC or an offset such as +01:00; names of other zones are ambiguous")
	}
	at, err := time.Parse(time.RFC3339Nano, local+zone)
	if err != nil {
		return time.Time{}, fmt.Errorf("%s is not a real date and time; the order is year, month, day", local)
	}
	at = at.UTC()
	if at.Year() < 1970 || at.Year() > 9999 {
		return time.Time{}, errors.New("the year must be from 1970 to 9999")
	}
	return at, nil
}

func parseDuration(text string) (tideline.Duration, error) {
	var total int64
	for rest := plain(text); ; {
		parts := quantity.FindStringSubmatch(rest)
		if parts != nil && parts[2] == "" && parts[0] == rest {
			return 0, fmt.Errorf("the number needs a unit, such as %[1]ss or %[1]sm", parts[1])
		}
		if parts == nil || durationUnits[parts[2]] == 0 {
			return 0, errors.New(`want a duration such as 5s, 1m30s or "2 days"; the units are ms, s, m, h, d and w`)
		}
		term, ok := scale(parts[1], int64(durationUnits[parts[2]]))
		if !ok || term > math.MaxInt64-total {
			return 0, errors.New("the duration is too long")
		}
		total += term
		rest = rest[len(parts[0]):]
		if rest == "" {
			return tideline.Duration(total), nil
		}
	}
}

func parseSize(text string) (int64, error) {
	text = strings.TrimSuffix(plain(text), ".0") // as for a count
	parts := quantity.FindStringSubmatch(text)
	if parts == nil || parts[0] != text || sizeUnits[parts[2]] == 0 || parts[2] == "" && strings.Contains(text, ".") {
		return 0, errors.New("want a whole number of bytes, or a size such as 256MiB or 2GB")
	}
	size, ok := scale(parts[1], sizeUnits[parts[2]])
	if !ok {
		return 0, errors.New("the size is too large")
	}
	return size, nil
}

// scale multiplies a decimal by its unit exactly, and drops the fraction.
func scale(decimal string, unit int64) (int64, bool) {
	value, ok := new(big.Rat).SetString(decimal)
	if !ok {
		return 0, false
	}
	value.Mul(value, big.NewRat(unit, 1))
	whole := new(big.Int).Quo(value.Num(), value.Denom())
	return whole.Int64(), whole.IsInt64()
}

func parseCount(text string) (int, error) {
	// Some JSON writers have only floats. "1.000" may be a thousand, so it is refused.
	count, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 31)
	if err != nil {
		return 0, fmt.Errorf("want a whole number up to %d, in digits only", math.MaxInt32)
	}
	return int(count), nil
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, errors.New("want true or false")
}
