package reshape

import (
	"context"
	"crypto/pbkdf2"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file keeps a pipeline to one mask key, since hashes under two would not join.

// keyFact is the name of the key's secret, a space, and the key's fingerprint.
const keyFact = "maskKey"

// A guess at the key is tested against a hash in one round of HMAC. Against a
// fingerprint it takes this many, for each pipeline anew.
const (
	fingerprintRounds = 50_000
	fingerprintBytes  = 8
)

// A KeyError says that this process lacks the pipeline's mask key.
type KeyError string

func (e KeyError) Error() string { return string(e) }

// keys are a pipeline's mask key and this process's, as their fingerprints.
type keys struct {
	fact metadata.Fact
	// secret is the name in the settings.
	secret string
	// stored is empty if any key will do, and own if the settings hash nothing.
	stored, own string
}

func (k keys) text() string { return k.secret + " " + k.own }

func (k keys) differ() bool { return k.stored != "" && k.stored != k.own }

func readKeys(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, secret string, s *shape.Shape,
) (k keys, err error) {
	if !s.Hashes() {
		return k, nil
	}
	key, err := s.Key()
	if err != nil {
		return k, KeyError(sink.Classify(err).Hint)
	}
	fingerprint, err := pbkdf2.Key(sha256.New, key, p.Salt, fingerprintRounds, fingerprintBytes)
	if err != nil {
		return k, err
	}
	k.secret, k.own = secret, hex.EncodeToString(fingerprint)
	k.fact, err = store.Fact(ctx, p.Pipeline, keyFact)
	// To name another secret is to ask for another key.
	if name, stored, _ := strings.Cut(k.fact.Value, " "); name == secret {
		k.stored = stored
	}
	return k, err
}

func (k keys) refusal(pipeline string) error {
	return KeyError(fmt.Sprintf(
		"secret %q is not the key that %s hashes with, so one value would get two hashes; put that key back, "+
			"or to change it, give every worker the new one and run `tideline apply FILE` where that is set too",
		k.secret, pipeline))
}

// CheckKey returns a [KeyError] unless s, the shape of the settings, would hash as the pipeline does.
func CheckKey(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, settings tideline.Source, s *shape.Shape,
) error {
	k, err := readKeys(ctx, store, p, settings.MaskSecret, s)
	if err == nil && k.differ() {
		return k.refusal(p.Pipeline)
	}
	return err
}

// adoptKey is CheckKey that stores the first key, and returns its fingerprint.
func adoptKey(ctx context.Context, store *metadata.Store, p *metadata.Pipeline, s *shape.Shape) (string, error) {
	k, err := readKeys(ctx, store, p, p.Settings.Source.MaskSecret, s)
	switch {
	case err != nil || k.own == k.stored:
		return k.own, err
	case k.differ():
		return "", k.refusal(p.Pipeline)
	default:
		return k.own, store.ReplaceFact(ctx, p.Term, k.fact, k.text())
	}
}

// A Rotation makes this process's mask key the pipeline's.
type Rotation struct {
	store *metadata.Store
	term  metadata.Term
	keys  keys
}

// PlanRotation returns nil if the pipeline takes the key of s, the shape of the
// settings, as it is. Without a key, it returns a [KeyError].
func PlanRotation(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, settings tideline.Source, s *shape.Shape,
) (*Rotation, error) {
	k, err := readKeys(ctx, store, p, settings.MaskSecret, s)
	if err != nil || !k.differ() {
		return nil, err
	}
	return &Rotation{store, p.Term, k}, nil
}

// Do needs the pipeline to be stopped.
func (r *Rotation) Do(ctx context.Context) error {
	return r.store.ReplaceFact(ctx, r.term, r.keys.fact, r.keys.text())
}

// Undo is for a pipeline that did not start under the new key.
func (r *Rotation) Undo(ctx context.Context) error {
	p, err := r.store.Pipeline(ctx, r.term.Pipeline)
	if err != nil {
		return err
	}
	return r.store.ReplaceFact(ctx, p.Term, metadata.Fact{Name: keyFact, Value: r.keys.text()}, r.keys.fact.Value)
}
