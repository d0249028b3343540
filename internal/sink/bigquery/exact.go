package bigquery

import (
	"bytes"
	"errors"
	"io"
	"math/big"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	rest "google.golang.org/api/bigquery/v2"
)

// PostgreSQL's numeric and jsonb hold numbers that BigQuery would round without
// a word. This file tells which.

var errInexact = errors.New("a number that would not stay exact")

// A decimal is how many digits a column has before its point and after it.
type decimal struct{ whole, fraction int }

// decimalOf follows BigQuery's table of decimal types.
func decimalOf(field *rest.TableFieldSchema) decimal {
	switch {
	case field.Precision > 0:
		return decimal{int(field.Precision - field.Scale), int(field.Scale)}
	case field.Type == "BIGNUMERIC":
		return decimal{38, 38}
	default:
		return decimal{29, 9}
	}
}

// fit returns a number without its trailing zeros, if the column holds it.
func (d decimal) fit(number []byte) ([]byte, error) {
	if bytes.ContainsRune(number, '.') {
		number = bytes.TrimSuffix(bytes.TrimRight(number, "0"), []byte("."))
	}
	whole, fraction, _ := bytes.Cut(bytes.TrimLeft(number, "-0"), []byte("."))
	if len(whole) > d.whole || len(fraction) > d.fraction || string(whole) == "NaN" {
		return nil, errInexact
	}
	return number, nil
}

// checkNumbers requires each number of a JSON text to be a 64-bit integer or a float64.
func checkNumbers(document []byte) error {
	tokens := jsontext.NewDecoder(bytes.NewBuffer(document))
	for {
		token, err := tokens.ReadToken()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case token.Kind() == '0' && !is64Bit(token.String()):
			return errInexact
		}
	}
}

func is64Bit(number string) bool {
	if _, err := strconv.ParseInt(number, 10, 64); err == nil {
		return true
	}
	if _, err := strconv.ParseUint(number, 10, 64); err == nil {
		return true
	}
	nearest, err := strconv.ParseFloat(number, 64)
	if err != nil {
		return false
	}
	given, ok := new(big.Rat).SetString(number)
	kept, _ := new(big.Rat).SetString(strconv.FormatFloat(nearest, 'g', -1, 64))
	return ok && given.Cmp(kept) == 0
}
