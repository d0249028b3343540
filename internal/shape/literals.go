package shape

import (
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

// This file takes from an expression the numbers that CEL's parser would round or refuse.

// tokens matches what can hold a digit, as CEL's grammar has it: a comment, the forms of
// a string, a quoted name, a name, and as its one group a number.
var tokens = regexp.MustCompile(strings.Join([]string{
	`//[^\n]*`,
	`(?:[bB]?[rR]|[rR][bB])(?s:""".*?"""|'''.*?'''|"[^"]*"|'[^']*')`,
	`[bB]?(?s:"""(?:\\.|[^\\])*?"""|'''(?:\\.|[^\\])*?'''|"(?:\\.|[^\\"])*"|'(?:\\.|[^\\'])*')`,
	"`[^`]*`",
	`[A-Za-z_]\w*`,
	`(0[xX][0-9a-fA-F]+[uU]?|\d*\.\d+(?:[eE][+-]?\d+)?|\d+(?:[eE][+-]?\d+|[uU])?)`,
}, "|"))

// liftNumbers puts a name of the same length in the place of each literal that is
// no int, and returns those literals by their offsets in characters.
func liftNumbers(text string) (string, map[int32]string) {
	lifted := make(map[int32]string)
	rest := []byte(text)
	for _, match := range tokens.FindAllStringSubmatchIndex(text, -1) {
		start, end := match[2], match[3]
		if start < 0 || isInt(text[start:end]) {
			continue
		}
		lifted[int32(utf8.RuneCountInString(text[:start]))] = text[start:end]
		copy(rest[start:end], "_"+strings.Repeat(" ", end-start))
	}
	return string(rest), lifted
}

func isInt(literal string) bool {
	digits, base := inBase(literal)
	_, err := strconv.ParseInt(digits, base, 64)
	return err == nil
}

func inBase(literal string) (digits string, base int) {
	if digits, isHex := strings.CutPrefix(strings.ToLower(literal), "0x"); isHex {
		return digits, 16
	}
	return literal, 10
}

// literalValue returns false for a number that is too long.
func literalValue(literal string) (ref.Val, bool) {
	if unsigned, ok := strings.CutSuffix(strings.ToLower(literal), "u"); ok {
		digits, base := inBase(unsigned)
		n, err := strconv.ParseUint(digits, base, 64)
		return types.Uint(n), err == nil
	}
	d, ok := parseDecimal(literal)
	return d, ok && d.bits() <= maxBits
}
