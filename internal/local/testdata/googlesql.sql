ALTER DATABASE `shop-prod` SET OPTIONS (
  default_sequence_kind = 'bit_reversed_positive',
  default_time_zone = 'Europe/Zürich',
  optimizer_version = 7,
  version_retention_period = '7d'
);

CREATE LOCALITY GROUP cold OPTIONS (
  storage = 'hdd'
);

CREATE PLACEMENT europe OPTIONS (
  instance_partition = 'europe-partition'
);

CREATE PROTO BUNDLE (
  shop.Address,
  shop.Tier,
);

CREATE SCHEMA billing;

CREATE SEQUENCE InvoiceNumbers;

CREATE FUNCTION billing.Tax(net FLOAT64) RETURNS FLOAT64 SQL SECURITY INVOKER AS (net * 0.081);

CREATE TABLE Customers (
  Id UUID NOT NULL DEFAULT (NEW_UUID()),
  uuid STRING(MAX) DEFAULT ('x UUID, PLACEMENT KEY; (NEW_UUID())'),
  Region STRING(MAX) NOT NULL PLACEMENT KEY,
  Friends ARRAY<UUID>,
  Address shop.Address,
  Tier shop.Tier,
  Photo BYTES(MAX) OPTIONS (
    locality_group = 'cold'
  ),
  Profile JSON,
  Profile_Tokens TOKENLIST AS (TOKENIZE_JSON(Profile)) HIDDEN,
  Taste ARRAY<FLOAT32>(vector_length=>3),
  Updated TIMESTAMP NOT NULL DEFAULT (PENDING_COMMIT_TIMESTAMP()) ON UPDATE (PENDING_COMMIT_TIMESTAMP()) OPTIONS (
    allow_commit_timestamp = true,
    locality_group = 'cold'
  ),
) PRIMARY KEY(Id), OPTIONS (
  locality_group = 'default'
);

CREATE UNIQUE INDEX CustomersByRegion ON Customers(Region) OPTIONS (
  locality_group = 'cold'
);

CREATE SEARCH INDEX CustomersByProfile ON Customers(Profile_Tokens);

CREATE VECTOR INDEX CustomersByTaste ON Customers(Taste) WHERE Taste IS NOT NULL OPTIONS (
  distance_type = 'COSINE'
);

CREATE TABLE `Order` (
  Id UUID NOT NULL,
  Number INT64 NOT NULL AUTO_INCREMENT,
  Referrer UUID,
  Net FLOAT64,
  Tax FLOAT64 NOT NULL AS (billing.Tax(Net)) STORED,
  Twice FLOAT64 AS (Net * 2) STORED,
  Placed TIMESTAMP,
  CONSTRAINT Taxable CHECK(billing.Tax(Net) < 1000),
  CONSTRAINT Positive CHECK(Net > 0),
  CONSTRAINT Referred FOREIGN KEY(Referrer) REFERENCES Customers(Id) NOT ENFORCED,
) PRIMARY KEY(Id, Number),
  INTERLEAVE IN Customers ON DELETE NO ACTION,
  ROW DELETION POLICY (OLDER_THAN(Placed, INTERVAL 400 DAY));

CREATE TABLE billing.Invoices (
  Number INT64 NOT NULL DEFAULT (GET_NEXT_SEQUENCE_VALUE(SEQUENCE InvoiceNumbers)),
  Customer UUID,
  FOREIGN KEY(Customer) REFERENCES Customers(Id) ON DELETE CASCADE ENFORCED,
) PRIMARY KEY(Number);

CREATE TABLE Visits (
  Page STRING(MAX),
), OPTIONS (
  columnar_policy = 'enabled'
);

ALTER TABLE `Order` ADD CONSTRAINT Billed FOREIGN KEY(Number) REFERENCES billing.Invoices(Number) NOT ENFORCED;

CREATE VIEW Regions SQL SECURITY DEFINER AS SELECT Customers.Region FROM Customers;

CREATE OR REPLACE PROPERTY GRAPH Referrals
  NODE TABLES(
    Customers
      KEY(Id)
      LABEL Customers PROPERTIES(Id, Region)
  );

CREATE CHANGE STREAM everything
  FOR Customers, `Order`
OPTIONS (
  allow_txn_exclusion = true,
  partition_mode = 'MUTABLE_KEY_RANGE',
  retention_period = '30d',
  value_capture_type = 'NEW_ROW'
);

CREATE ROLE reader;

GRANT SELECT ON TABLE Customers TO ROLE reader;

GRANT SELECT ON CHANGE STREAM everything TO ROLE reader;

ALTER STATISTICS auto_20260101_00_00_00UTC SET OPTIONS (
  allow_gc = false
);

Proto Bundle Descriptors:
file {
  name: "shop.proto"
  package: "shop"
  message_type {
    name: "Address"
    field {
      name: "city"
      number: 1
      label: LABEL_OPTIONAL
      type: TYPE_STRING
    }
  }
  enum_type {
    name: "Tier"
    value {
      name: "PLAIN"
      number: 0
    }
  }
  syntax: "proto3"
}
;
